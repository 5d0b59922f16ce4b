import pytest

from autoparallel.units import parse_nbytes


@pytest.mark.parametrize(
    ("amount", "nbytes"),
    [
        ("70GiB", 70 << 30),
        ("70g", 70 << 30),
        ("70Gi", 70 << 30),
        ("70 GB", 70 * 10**9),
        (" 1.5 tib ", 3 << 39),
        ("512mb", 512 * 10**6),
        ("100 B", 100),
        ("4096", 4096),
        (7e10, 70 * 10**9),
    ],
)
def test_amounts_are_read_as_people_write_them(amount, nbytes):
    assert parse_nbytes(amount) == nbytes


@pytest.mark.parametrize("amount", ["", "GiB", "70 gigs", "-1g", "0GiB", "70,5g", 0, 0.9, float("nan"), True, None])
def test_anything_else_is_refused(amount):
    with pytest.raises(ValueError, match="is not an amount of memory"):
        parse_nbytes(amount)
