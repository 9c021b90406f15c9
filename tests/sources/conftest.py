import psycopg
import pytest

from tests.sources.postgres import start_postgres


@pytest.fixture(scope="session")
def postgres_url():
    with start_postgres() as url:
        yield url


@pytest.fixture
def database(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection
