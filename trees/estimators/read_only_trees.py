"""The read-only list that a forest returns as `estimators_`."""

from typing import Any, NoReturn


def raise_read_only(*_args: Any, **_kwargs: Any) -> NoReturn:
    """Reject an edit of `estimators_`."""
    raise ReadOnlyTreesError(
        "estimators_ is read-only, since the forest predicts from arrays that hold all of its trees. To add "
        "trees, set warm_start=True, raise n_estimators and fit again. To remove or merge trees, edit the "
        "estimators_ of to_sklearn(), or average the predictions of list(forest.estimators_)."
    )


class ReadOnlyTreesError(TypeError, AttributeError):
    """Python raises `TypeError` for an immutable sequence, and `AttributeError` for a read-only property."""


class ReadOnlyTrees(list[Any]):
    """A list that raises on every edit. Its slices, copies and pickles are plain lists."""

    append = extend = insert = remove = pop = clear = sort = reverse = raise_read_only
    __setitem__ = __delitem__ = __iadd__ = __imul__ = raise_read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
