"""The keys of `commits`, which pins what a run read from the Hub without becoming part of its experiment."""


def commit_key(repo: str, revision: str | None, data: bool = False) -> str:
    """A pin holds for one name and revision, so a recipe that asks for another does not inherit it."""
    return f"{'datasets/' if data else ''}{repo}@{revision or 'main'}"
