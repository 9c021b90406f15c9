import uuid

import pytest
from qdrant_client import AsyncQdrantClient, QdrantClient, models

import relfeed
from relfeed.sources import QdrantSource, Search, SourceError
from tests.sources.corpus import VECTORS


def test_search_with_named_vector_and_dict_filter_returns_uuids(client):
    qdrant, ids = QdrantClient(":memory:"), [str(uuid.UUID(int=n)) for n in range(50)]
    config = {
        "picture": models.VectorParams(size=16, distance="Euclid"),
        "caption": models.VectorParams(size=2, distance="Cosine"),
    }
    qdrant.create_collection("items", config)
    points = [
        models.PointStruct(id=item, vector={"picture": VECTORS[n].tolist()}, payload={"odd": bool(n % 2)})
        for n, item in enumerate(ids)
    ]
    qdrant.upsert("items", [*points, models.PointStruct(id=1, vector={"caption": [1, 0]})])
    source = QdrantSource(qdrant, "items", using="picture")
    assert list(source.fetch([1, ids[3]])) == [ids[3]]

    odd = {"must": [{"key": "odd", "match": {"value": True}}]}
    search = Search.open(client, source, ids[0], filter=odd, hits=5)
    assert set(search.step(search.rank(1).ids, top=50, include_labeled=True).ranking.ids) == set(ids[1::2])
    with pytest.raises(relfeed.InvalidArgument, match="using='picture', using='caption'"):
        Search.open(client, QdrantSource(qdrant, "items"), VECTORS[0])
    with pytest.raises(SourceError, match="mustt"):
        Search.open(client, source, ids[0], filter={"mustt": odd["must"]})


def test_source_with_unsupported_configuration_raises(client):
    qdrant = QdrantClient(":memory:")
    qdrant.create_collection("blocks", models.VectorParams(size=16, distance="Manhattan"))
    with pytest.raises(relfeed.InvalidArgument, match="Cosine, Euclid or Dot"):
        QdrantSource(qdrant, "blocks").metric()
    with pytest.raises(SourceError, match="absent"):
        Search.open(client, QdrantSource(qdrant, "absent"), VECTORS[0])
    with pytest.raises(relfeed.InvalidArgument, match="not AsyncQdrantClient"):
        QdrantSource(AsyncQdrantClient(":memory:"), "items")


@pytest.mark.parametrize("spell", [lambda u: u.hex, lambda u: u.urn, lambda u: str(u).upper()])
def test_search_by_any_uuid_spelling_finds_the_point_once(client, spell):
    qdrant, ids = QdrantClient(":memory:"), [uuid.UUID(int=0xABC0 + n) for n in range(20)]
    qdrant.create_collection("items", models.VectorParams(size=16, distance="Euclid"))
    qdrant.upsert("items", models.Batch(ids=list(map(spell, ids)), vectors=VECTORS[:20].tolist()))
    source = QdrantSource(qdrant, "items")
    assert source.fetch([spell(ids[3])]) == {spell(ids[3]): VECTORS[3].tolist()}
    search = Search.open(client, source, spell(ids[0]))
    assert sorted(search.rank(None).ids) == list(map(str, ids[1:]))
