from callboard import coding_tools
from callboard.client import Client
from callboard.server import Grant
from tests.support import fails, sandbox
from tests.support.repositories import branches, obey, start_repository


async def test_a_tenant_gets_no_worktree(serve, work):
    own = start_repository(work)

    async def authorize(access):
        return Grant(metadata={"tenant": "north"}, work_roots=[own])

    api = await serve(
        default=obey,
        tools=coding_tools(),
        launcher=sandbox(),
        server={"services": {"auth": authorize}},
    )
    async with Client(api.address, token="north") as remote:
        with fails("auth.forbidden", "worktree"):
            await remote.create_session(worktree=True)
        assert branches(own) == ["main"]


async def test_a_client_gets_no_worktree_of_a_repository_that_is_above_its_roots(serve, work):
    (inner := start_repository(work) / "inner").mkdir()

    async def authorize(access):
        return Grant(work_roots=[inner])

    api = await serve(server={"services": {"auth": authorize}})
    async with Client(api.address, token="any") as remote:
        with fails("session.outside_roots"):
            await remote.create_session(worktree=True)


async def test_a_tenant_rewinds_its_own_files_and_no_other_tenants(serve, work):
    async def authorize(access):
        tenant = access.headers["authorization"].split()[-1]
        return Grant(metadata={"tenant": tenant}, work_roots=[work / tenant])

    for name in ("north", "south"):
        (work / name).mkdir()
    options = {"default": obey, "tools": coding_tools(), "launcher": sandbox()}
    api = await serve(**options, server={"services": {"auth": authorize}})
    async with Client(api.address, token="north") as north:
        session = await north.create_session()
        point = (await session.run("echo 1 > f")).turn_id
        async with Client(api.address, token="south") as south:
            with fails("session.not_found"):
                await (await south.resume_session(session.id)).rewind(point, files=True)
        assert "-1" in (await session.preview_rewind(point)).diff
        assert (await session.rewind(point, files=True)).restored == ("f",)
    assert not list(work.glob("*/*"))
