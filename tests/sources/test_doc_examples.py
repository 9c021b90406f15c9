from tests.doc_examples import extract_code_blocks


def test_sources_page_examples_run(server, postgres_url, monkeypatch, capsys):
    monkeypatch.setenv("DATABASE_URL", postgres_url)
    names = {}
    for block in extract_code_blocks("docs/sources.md", "python", server):
        exec(block, names)
        assert capsys.readouterr().out
    assert names["search"].info().state.item_count > 100
    assert names["in_stock"][names["search"].rank(None).ids].all()
    names["client"].close()
