// pi-durable: one harness for all sessions, on one SQLite file, with a watcher for each session.
//
// SQLite is the storage that it advises for long-running agents. It runs it with a write-ahead log
// and synchronous = NORMAL, so only checkpoints fsync. It has no telemetry without an adapter.
//
// It has no event for a delta. On its defaults, a watcher sees the answer so far every 100 ms, and
// then the finished entry. So this watcher reads all of the text in fewer pieces, and counts words.

import { BACKGROUND_CONTEXT as context } from "@earendil-works/chord/context";
import { Harness, createRegistry, defineExtension, defineTool } from "@earendil-works/pi-durable";
import { openNodeSqliteStorage } from "@earendil-works/pi-durable/storage/sqlite/node";
import { obj, str } from "@earendil-works/pi-schema";

import { DESCRIPTION, INSTRUCTIONS, MODEL, echo } from "./given.mjs";
import { PROVIDER, modelsAt } from "./pi_models.mjs";

const tool = defineTool({
  name: "echo",
  description: DESCRIPTION,
  parameters: obj({ text: str() }),
  execute: async ({ text }) => ({ output: [{ type: "text", text: echo(text) }] }),
});

function words(message) {
  if (message?.role !== "assistant") return 0;
  const text = message.content.map((part) => part.text ?? "").join("");
  return text.split(" ").length - 1;
}

export async function host(url, data) {
  const registry = createRegistry();
  registry.install(defineExtension({ name: "bench", tools: [tool] }));
  const storage = await openNodeSqliteStorage(`${data}/history.sqlite`);
  const harness = await Harness.open(storage, { models: modelsAt(url), registry }, context);
  const agent = { model: { provider: PROVIDER, modelId: MODEL }, instructions: INSTRUCTIONS };

  async function* converse(_, prompts) {
    const ownership = { kind: "ownerless" };
    const conversation = await harness.createConversation({ ownership, agent }, context);
    const watch = await conversation.watch(context);
    let newest, finished, shown, ended;
    watch.start(async ({ value: { entries, docs } }) => {
      const fresh = entries.slice(entries.findLastIndex((entry) => entry.id === newest) + 1);
      for (const entry of fresh) finished += words(entry.model?.[0]);
      newest = entries.at(-1)?.id;
      shown = finished + words(docs["pi.live"].generation?.message);
      if (fresh.length && !docs["pi.live"].run) ended.resolve();
    });
    for (const content of prompts) {
      [finished, ended] = [0, Promise.withResolvers()];
      const submission = await conversation.submit({ type: "input", content }, context);
      const outcome = await submission.wait(context);
      if (outcome.status !== "done") throw new Error(JSON.stringify(outcome));
      await ended.promise;
      yield shown;
    }
    await watch.stop();
  }

  return { converse, close: () => harness.close(context) };
}
