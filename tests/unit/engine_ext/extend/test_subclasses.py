import pkgutil

import pytest

from engine_ext.extend.subclasses import PLAIN_SUBCLASSES, is_extended, subclass_of, subclass_path


@pytest.mark.parametrize(
    ("base", "mixin"), [(base, mixin) for base in PLAIN_SUBCLASSES for mixin in PLAIN_SUBCLASSES[base]]
)
def test_each_plain_subclass_is_its_mixin_over_its_base(base, mixin):
    if "Ray" in base:
        pytest.importorskip("ray")
    path = subclass_path(mixin, base)
    subclass, ours, stock = map(pkgutil.resolve_name, (path, mixin, base))
    assert subclass is subclass_of(ours, stock)
    assert subclass.__mro__.index(ours) < subclass.__mro__.index(stock)
    assert (is_extended(path), is_extended(base)) == (True, False)
    assert subclass_path(mixin, path) == path
