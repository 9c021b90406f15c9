"""The page's HTTP routes, on the service in this process."""

import csv
import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import relfeed
from relfeed_service.tools.explore.app import METHOD_TITLES, create_app
from relfeed_service.tools.explore.gallery import DigitGallery, DirectoryGallery
from relfeed_service.tools.explore.saved_searches import SavedSearches
from relfeed_service.tools.images.embedding import embed_directory
from relfeed_service.tools.images.extractors import DescriptorExtractor
from tests.tools.images.samples import make_noise_image, save_image, write_digit_images, write_noise_images

ROOT = "/secret/"
NAMES = [f"{index:02}.png" for index in range(20)]


@pytest.fixture
def client():
    with relfeed.Client(":memory:") as client:
        yield client


@pytest.fixture
def start_app(client, tmp_path, monkeypatch):
    """Return a function that writes images with the given names, and starts a new app on their directory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def start_app(*names, features="descriptors", directory="images"):
        image_directory = write_noise_images(tmp_path / directory, *names)
        gallery = DirectoryGallery(embed_directory(image_directory, DescriptorExtractor(features), 1))
        searches = SavedSearches(client, gallery, tmp_path / "searches", tmp_path / "labels")
        return create_app(gallery, searches, ROOT).test_client()

    return start_app


@pytest.fixture
def http(start_app):
    return start_app(*NAMES)


def create_search(http, index=0):
    return f"{ROOT}searches/" + http.post(f"{ROOT}searches", json={"id": index}).json["key"]


def upload_query(http, path):
    return f"{ROOT}searches/" + http.post(f"{ROOT}uploads?name=mine.png", data=path.read_bytes()).json["key"]


def submit_answer(http, search_url, index, label):
    return http.post(f"{search_url}/answer", json={"id": index, "label": label}).json


def get_labels(view):
    return {card["name"]: card["label"] for card in view["answers"]}


def parse_csv(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_correct_answers_from_many_queries_raise_target_class_fraction(start_app, tmp_path):
    write_digit_images(tmp_path / "images", classes=range(10), images_per_class=40)
    http, fractions = start_app(), []
    for query_index in range(0, 400, 10):
        search_url = create_search(http, query_index)
        views = [http.get(search_url).json]
        prefix = views[0]["query"]["name"][:2]
        for _ in range(3):
            for card in views[-1]["questions"]:
                label = "relevant" if card["name"].startswith(prefix) else "irrelevant"
                view = submit_answer(http, search_url, card["id"], label)
            views.append(view)
        fractions.append([np.mean([c["name"].startswith(prefix) for c in v["results"][:48]]) for v in views])
    gains = np.array(fractions)[:, -1] - np.array(fractions)[:, 0]
    assert (np.diff(np.mean(fractions, axis=0)) > 0).all()
    assert gains.mean() > 0.1
    assert np.mean(gains > 0) >= 0.9


def test_undo_restores_each_earlier_view(http):
    search_url = create_search(http)
    views = [http.get(search_url).json]
    first_questions = views[0]["questions"]
    for card, label in zip(first_questions, ["relevant", "irrelevant", "skipped"] * 2, strict=True):
        views.append(submit_answer(http, search_url, card["id"], label))
    assert [view["round"] for view in views] == [1] * 6 + [2]
    views.append(submit_answer(http, search_url, card["id"], "relevant"))
    views.append(submit_answer(http, search_url, first_questions[1]["id"], "cleared"))
    assert len(views[-1]["answers"]) == 5
    for expected in [*views[-2::-1], views[0]]:  # one more undo than there are changes
        view = http.post(f"{search_url}/undo").json
        assert get_labels(view) == get_labels(expected)
        for key in ("questions", "round", "can_undo"):
            assert view[key] == expected[key]
        assert [card["id"] for card in view["results"]] == [card["id"] for card in expected["results"]]


@pytest.mark.parametrize("method", METHOD_TITLES)
def test_change_method_keeps_labels_and_undo(http, client, method):
    search_url = create_search(http)
    for index, label in enumerate(["relevant", "irrelevant", "skipped"], 1):
        before = submit_answer(http, search_url, index, label)
    after = http.post(f"{search_url}/method", json={"method": method}).json
    assert (after["method"], get_labels(after), after["total"]) == (method, get_labels(before), 18)
    assert not {0, 1, 2, 3} & {card["id"] for card in after["questions"]}
    assert get_labels(http.post(f"{search_url}/undo").json) == {"01.png": "relevant", "02.png": "irrelevant"}
    assert len(client.list_sessions()) == 1


@pytest.mark.parametrize("image_count", [1, 3])
def test_search_with_all_images_judged_has_no_questions(start_app, image_count):
    http = start_app(*NAMES[:image_count])
    search_url = create_search(http)
    for index in range(1, image_count):
        submit_answer(http, search_url, index, "relevant")
    view = http.get(search_url).json
    assert (view["questions"], [card["name"] for card in view["results"]]) == ([], NAMES[1:image_count])


def test_upload_ranks_its_duplicate_first(http, tmp_path):
    view = http.get(upload_query(http, tmp_path / "images/07.png")).json
    assert (view["query"]["name"], view["results"][0]["name"]) == ("mine.png", "07.png")
    assert http.get(ROOT + view["query"]["url"]).mimetype == "image/jpeg"


def test_upload_invalid_image_stores_nothing(http, tmp_path):
    assert http.post(f"{ROOT}uploads", data=b"text").status_code == 422
    assert not list((tmp_path / "searches").iterdir())


def test_digit_upload_is_centred_and_scaled_like_data_set():
    gallery, correct_count = DigitGallery(), 0
    for index in range(30):
        canvas, file = Image.new("L", (400, 300), 230), io.BytesIO()
        canvas.paste(gallery.load_image(index, 0).point(lambda level: 30 + level * 200 // 255), (10, 90))
        canvas.save(file, "PNG")
        nearest_index = np.linalg.norm(gallery.vectors - gallery.embed_upload(file), axis=1).argmin()
        correct_count += gallery.names[nearest_index][:7] == gallery.names[index][:7]
    assert correct_count >= 27


def test_restart_with_other_files_and_features_keeps_labels(http, start_app, client, tmp_path):
    search_url = upload_query(http, tmp_path / "images/07.png")
    labels = {"01.png": "relevant", "02.png": "irrelevant", "03.png": "skipped"}
    for index, label in enumerate(labels.values(), 1):
        submit_answer(http, search_url, index, label)
    http.post(f"{search_url}/method", json={"method": "rocchio"})
    shutil.rmtree(tmp_path / "labels")

    (tmp_path / "images/02.png").rename(tmp_path / "02.png")
    http = start_app("000 new.png", features="bmpm")
    view = http.get(search_url).json
    assert (view["method"], get_labels(view)) == ("rocchio", {"01.png": "relevant", "03.png": "skipped"})
    assert dict(parse_csv(http.get(f"{search_url}/labels.csv").data)[2:]) == labels
    assert (len(client.list_collections()), len(client.list_sessions())) == (1, 1)

    (tmp_path / "02.png").rename(tmp_path / "images/02.png")
    assert get_labels(start_app().get(search_url).json) == labels


def test_restart_without_query_image_continues_from_labels(http, start_app, tmp_path):
    search_url = create_search(http)
    submit_answer(http, search_url, 1, "relevant")
    (tmp_path / "images/00.png").unlink()
    view = start_app().get(search_url).json
    assert (view["query"]["url"], get_labels(view), len(view["questions"])) == (
        None,
        {"01.png": "relevant"},
        6,
    )


def test_search_with_expired_session_opens_again(http, client):
    search_url = create_search(http)
    expected = http.get(search_url).json
    client.session(client.list_sessions()[0].id).delete()
    assert http.get(search_url).json == expected


def test_search_of_other_directory_is_not_listed(http, start_app):
    search_url = create_search(http)
    submit_answer(http, search_url, 1, "relevant")
    other_http = start_app(*NAMES, directory="other images")
    assert other_http.get(f"{ROOT}searches").json == []
    assert other_http.delete(search_url).status_code == 404
    assert [entry["answer_count"] for entry in http.get(f"{ROOT}searches").json] == [1]


def test_delete_search_removes_session_and_files(http, client, tmp_path):
    search_url = upload_query(http, tmp_path / "images/07.png")
    submit_answer(http, search_url, 1, "relevant")
    assert http.delete(search_url).status_code == 200
    assert [
        *client.list_sessions(),
        *(tmp_path / "searches").iterdir(),
        *(tmp_path / "labels").iterdir(),
    ] == []


def test_search_record_has_pinned_keys(http, client, tmp_path):
    create_search(http)
    [path] = (tmp_path / "searches").iterdir()
    assert json.loads(path.read_text()) == {
        "gallery": str(tmp_path / "images"),
        "query": "00.png",
        "is_upload": False,
        "method": "auto",
        "session_id": client.list_sessions()[0].id,
        "detached_labels": {},
    }


def test_label_file_of_release_0_1_opens_as_search(start_app, tmp_path):
    rows = '\ufeff"file","label"\r\n"00.png","query"\r\n"./=1.png","relevant"\r\n"02.png","skipped"\r\n'
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/labels-20260102-030405-0123abcd.csv").write_bytes(rows.encode())
    (tmp_path / "labels/labels-20260102-030405-00000000.csv").write_text("file,label\na,query\nb,relevant\n")
    (tmp_path / "labels/labels-20260102-030405-11111111.csv").write_bytes(b"\xff")
    http = start_app(*NAMES, "=1.png")
    [entry] = http.get(f"{ROOT}searches").json
    view = http.get(f"{ROOT}searches/{entry['key']}").json
    assert (view["query"]["name"], get_labels(view)) == (
        "00.png",
        {"=1.png": "relevant", "02.png": "skipped"},
    )


def test_create_search_with_unwritable_directory_names_it(http, client, tmp_path):
    (tmp_path / "searches").write_text("")
    response = http.post(f"{ROOT}searches", json={"id": 0})
    assert (response.status_code, client.list_sessions()) == (503, [])
    assert str(tmp_path / "searches") in response.text
    assert "Errno" not in response.text


def test_export_matches_without_probabilities_lists_the_page(http):
    search_url = create_search(http)
    http.post(f"{search_url}/method", json={"method": "rocchio"})
    confirmed, *others = submit_answer(http, search_url, 5, "relevant")["results"]
    assert parse_csv(http.get(f"{search_url}/matches.csv").data) == [
        ["file", "status", "probability"],
        ["00.png", "query", "1"],
        [confirmed["name"], "confirmed", "1"],
        *([card["name"], "ranked", ""] for card in others),
    ]


def test_csv_files_with_formula_names_are_safe_in_spreadsheet(start_app, tmp_path):
    names = ["\t=1.png", " =1.png", "+1.png", "-1.png", "=SUM(1).png", "@A1.png", 'a,"b";\n=1.png', "猫.png"]
    http = start_app(*names, os.fsdecode(b"\xff.png"))
    search_url = create_search(http, 8)
    for index in range(8):
        submit_answer(http, search_url, index, "relevant")
    content = http.get(f"{search_url}/labels.csv").data
    expected_names = ["file", "./\\xff.png", *(f"./{name}" for name in names[:6]), *names[6:]]
    assert parse_csv(content) == [
        *map(list, zip(expected_names, ["label", "query", *["relevant"] * 8], strict=True))
    ]
    assert [row[0] for row in parse_csv(http.get(f"{search_url}/matches.csv").data)] == expected_names
    assert [path.read_bytes() for path in (tmp_path / "labels").iterdir()] == [content]


def test_image_is_served_without_metadata(start_app, tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "private"
    metadata = {"exif": exif, "comment": "private", "xmp": b"private"}
    save_image(make_noise_image(0, (900, 600)), tmp_path / "images/0.jpg", **metadata)
    content = start_app().get(f"{ROOT}images/0/small").data
    assert Image.open(io.BytesIO(content)).size == (360, 240)
    assert b"private" not in content


def test_unindexed_or_replaced_file_is_not_served(http, tmp_path):
    write_noise_images(tmp_path / "images", "later.png")
    for path in (
        "images/20/small",
        "images/-1/small",
        "images/later.png",
        "static/../app.py",
        "searches/../query",
    ):
        assert http.get(ROOT + path).status_code == 404
    (tmp_path / "images/00.png").write_text("now a private note")
    assert b"private" not in http.get(f"{ROOT}images/0/small").data
    assert http.get(f"{ROOT}gallery").json["total"] == 19


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/", {}),
        ("/wrong/gallery", {}),
        ("/é/gallery", {}),
        (f"{ROOT}gallery", {"Host": "other.example"}),
        (f"{ROOT}gallery", {"Origin": "http://other.example"}),
        (f"{ROOT}gallery", {"Origin": "http://localhost:81"}),
        (f"{ROOT}gallery", {"Origin": "null"}),
        (f"{ROOT}images/0/small", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}),
        (ROOT, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}),
    ],
)
def test_request_with_wrong_path_host_or_origin_is_rejected(start_app, path, headers):
    response = start_app("0.png").get(path, headers=headers)
    assert response.status_code in (400, 403)
    assert "secret" not in response.text


def test_cross_site_link_opens_page_with_content_security_policy(http):
    with http.get(ROOT, headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}) as response:
        assert response.status_code == 200
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")


@pytest.mark.parametrize(
    "body",
    [[], {}, {"id": 20, "label": "relevant"}, {"id": True, "label": "relevant"}, {"id": 1, "label": []}],
)
def test_invalid_answer_changes_nothing(http, body):
    search_url = create_search(http)
    assert http.post(f"{search_url}/answer", json=body).status_code == 400
    assert http.get(search_url).json["answers"] == []
