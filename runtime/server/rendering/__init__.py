"""Markdown, code and diffs as trees of elements, so that a page never has to parse markup."""
