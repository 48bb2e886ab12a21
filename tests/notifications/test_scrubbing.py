import pytest

from tasks_app.scrubbing import Scrubber


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("PGPASSWORD=hunter2 psql", "PGPASSWORD=******** psql"),
        ("dump --db-password hunter2 shop", "dump --db-password ******** shop"),
        ("> Authorization: Bearer hunter2\n> Host: shop", "> Authorization: Bearer ********\n> Host: shop"),
        ("> X-Api-Key: hunter2", "> X-Api-Key: ********"),
        ('{"password": "hunter 2", "id": 7}', '{"password": ********, "id": 7}'),
        ("    api_key = 'hunter2'", "    api_key = ********"),
        ("pg_dump --no-password --clean", "pg_dump --no-password --clean"),
        ("Invalid token: it has expired", "Invalid token: it has expired"),
    ],
)
def test_a_value_that_follows_the_name_of_a_secret_is_masked(text, scrubbed):
    assert Scrubber("{}")(text) == scrubbed
