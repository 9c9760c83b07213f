"""Runs git, and gives sessions worktrees of their own."""
