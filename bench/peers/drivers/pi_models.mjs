// The model server as a provider of pi-ai, which both pi peers are built on.

import { openAICompletionsApi } from "@earendil-works/pi-ai/api/openai-completions.lazy";
import { createModels, createProvider } from "@earendil-works/pi-ai/models";

import { KEY, MODEL } from "./given.mjs";

export const PROVIDER = "bench";

export function modelsAt(baseUrl) {
  const model = {
    id: MODEL,
    name: MODEL,
    provider: PROVIDER,
    api: "openai-completions",
    baseUrl,
    input: ["text"],
    reasoning: false,
    contextWindow: 1e9, // so that it never compacts
    maxTokens: 16_384,
    cost: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 },
  };
  const auth = { apiKey: { name: PROVIDER, resolve: async () => ({ auth: { apiKey: KEY } }) } };
  const api = openAICompletionsApi();
  const models = createModels();
  models.setProvider(createProvider({ id: PROVIDER, baseUrl, auth, api, models: [model] }));
  return models;
}
