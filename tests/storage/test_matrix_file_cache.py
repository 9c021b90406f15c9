import numpy as np

from relfeed_service.storage.matrix_file_cache import MatrixFileCache, MatrixFileHeader

ROWS = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
HEADER = MatrixFileHeader("record", "segment", ROWS[0].nbytes, 0)


def test_open_matrix_of_existing_file_fetches_nothing(tmp_path):
    first = MatrixFileCache(tmp_path, None).open_matrix("name", HEADER, [ROWS[:1], ROWS[1:]])
    second = MatrixFileCache(tmp_path, None).open_matrix("name", HEADER, [-ROWS])
    assert first[:] == second[:] == ROWS.tobytes()


def test_remove_idle_files_keeps_mapped_file(tmp_path):
    files = MatrixFileCache(tmp_path, None)
    mapping = files.open_matrix("name", HEADER, [ROWS])
    files.remove_idle_files(idle_seconds=-1)
    assert files.get_path("name").exists()
    mapping.close()
    files.remove_idle_files(idle_seconds=-1)
    assert not files.get_path("name").exists()


def test_file_with_erased_rows_is_reused_unless_store_has_them(tmp_path):
    files = MatrixFileCache(tmp_path, None)
    files.open_matrix("name", HEADER, [ROWS])
    files.erase_rows(files.get_path("name"), np.array([2, 0]))
    erased_rows = ROWS * np.array([[0], [1], [0], [1]], np.float32)
    assert files.open_matrix("name", HEADER._replace(erased_count=2), [])[:] == erased_rows.tobytes()
    assert files.open_matrix("name", HEADER, [ROWS])[:] == ROWS.tobytes()
