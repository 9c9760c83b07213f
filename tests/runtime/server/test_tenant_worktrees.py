from callboard import coding_tools
from callboard.client import Client
from callboard.server import Grant
from tests.support import fails, results
from tests.support.repositories import (
    COMMIT,
    OK,
    branches,
    git,
    obey,
    sandbox,
    sh,
    start_repository,
    tree_of,
)


async def test_a_tenant_gets_a_worktree_of_its_own_repository_only(serve, work):
    repo = start_repository(work)
    own = repo / "north"
    own.mkdir()

    async def authorize(access):
        return Grant(metadata={"tenant": "north"}, work_roots=[own])

    api = await serve(
        default=obey,
        tools=coding_tools(),
        launcher=sandbox(),
        server={"services": {"auth": authorize}},
    )
    async with Client(api.address, token="north") as remote:
        with fails("session.outside_roots"):
            await remote.create_session(worktree=True)
        (own / ".git").write_text(f"gitdir: {repo}/.git\n")
        with fails("worktree.unavailable"):
            await remote.create_session(worktree=True)
        (own / ".git").unlink()
        start_repository(own)
        session = await remote.create_session(worktree=True)
        assert await sh(session, COMMIT) == OK
        assert git(own, "log", "-1", "--format=%s", (await tree_of(session)).branch) == "new"
        (own / ".git/objects/info/alternates").write_text(f"{repo}/.git/objects\n")
        await session.run("true")
        assert "alternates" in results(api.model.requests[-1])[-1].text
    assert branches(repo) == ["main"]
