import os

from yarl import URL

from tests.support.socks import socks_to


async def test_a_socks_proxy_is_used_for_all_but_loopback(shop, connect, model, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    entry = shop("http")
    url = URL(entry["url"])
    by_name = {"url": str(url.with_host("shop.test")), "headers": {"Host": url.authority}}
    async with socks_to(url.port) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"socks5h://me:p%40ss@{proxy.address}")
        for given, asked in [(entry, set()), (entry | by_name, {"shop.test"})]:
            session = await connect(given | {"perSession": True})
            assert (await model.use(session, "add", a=1, b=2)).output == "3"
            assert set(proxy.asked) == asked
            await session.close()
