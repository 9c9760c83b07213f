// pi-agent-core: an agent for each session, with its history in memory and one subscriber.
//
// It leaves storage to the application, so a turn's new messages are appended to a file, with no
// fsync. It has no telemetry unless it is given an adapter.

import { closeSync, openSync, writeSync } from "node:fs";

import { Agent } from "@earendil-works/pi-agent-core";
import { obj, str } from "@earendil-works/pi-schema";

import { DESCRIPTION, INSTRUCTIONS, MODEL, echo } from "./given.mjs";
import { PROVIDER, modelsAt } from "./pi_models.mjs";

const tool = {
  name: "echo",
  label: "Echo",
  description: DESCRIPTION,
  parameters: obj({ text: str() }),
  execute: async (_, { text }) => ({ content: [{ type: "text", text: echo(text) }] }),
};

export async function host(url, data) {
  const models = modelsAt(url);
  const model = models.getModel(PROVIDER, MODEL);

  async function* converse(name, prompts) {
    const agent = new Agent({
      initialState: { systemPrompt: INSTRUCTIONS, model, tools: [tool] },
      streamFn: models.streamSimple.bind(models),
    });
    const log = openSync(`${data}/${name}`, "a");
    let deltas;
    agent.subscribe((event) => {
      if (event.assistantMessageEvent?.type === "text_delta") deltas += 1;
      if (event.type === "agent_end") writeSync(log, `${JSON.stringify(event.messages)}\n`);
    });
    for (const prompt of prompts) {
      deltas = 0;
      await agent.prompt(prompt);
      if (agent.state.errorMessage) throw new Error(agent.state.errorMessage);
      yield deltas;
    }
    closeSync(log);
  }

  return { converse };
}
