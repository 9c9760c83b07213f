// The Vercel AI SDK: a stream for each turn, with the history in memory and telemetry off.
//
// It uses the low-memory form of streamText, which keeps no copy for a second reader, and makes no
// UI messages. The SDK leaves storage to the application, so a turn's new messages are appended to
// a file, with no fsync.

import { closeSync, openSync, writeSync } from "node:fs";

import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { experimental_streamTextLowMemory as streamText, isStepCount, tool } from "ai";
import { z } from "zod";

import { DESCRIPTION, INSTRUCTIONS, KEY, MODEL, echo } from "./given.mjs";

const tools = {
  echo: tool({
    description: DESCRIPTION,
    inputSchema: z.object({ text: z.string() }),
    execute: ({ text }) => echo(text),
  }),
};

export async function host(baseURL, data) {
  const options = { name: "bench", baseURL, apiKey: KEY, includeUsage: true };
  const model = createOpenAICompatible(options)(MODEL);

  async function* converse(name, prompts) {
    const log = openSync(`${data}/${name}`, "a");
    const history = [];
    for (const content of prompts) {
      const prompt = { role: "user", content };
      const { textStream } = streamText({
        model,
        tools,
        instructions: INSTRUCTIONS,
        messages: [...history, prompt],
        stopWhen: isStepCount(2),
        telemetry: { isEnabled: false },
        onEnd({ responseMessages }) {
          history.push(prompt, ...responseMessages);
          writeSync(log, `${JSON.stringify([prompt, ...responseMessages])}\n`);
        },
      });
      let deltas = 0;
      for await (const _ of textStream) deltas += 1;
      yield deltas;
    }
    closeSync(log);
  }

  return { converse };
}
