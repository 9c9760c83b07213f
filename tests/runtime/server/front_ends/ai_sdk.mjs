// Drives the shop with the `ai` package's own chat, and prints what the user would see.
import { once } from "node:events";
import * as ai from "ai";
import { Chat } from "@ai-sdk/react";

const [address, token] = process.argv.slice(2);
const transport = new ai.DefaultChatTransport({
  api: `${address}/api/v1/ai-sdk`,
  headers: { Authorization: `Bearer ${token}` },
  body: { tools: { locate: { description: "Where the user is.", parameters: { type: "object" } } } },
});
const broken = Promise.withResolvers();
const ran = [];
const chat = new Chat({
  id: "a/b ✓?",
  transport,
  sendAutomaticallyWhen: (state) =>
    ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) ||
    ai.lastAssistantMessageIsCompleteWithToolCalls(state),
  onToolCall({ toolCall: { toolName, toolCallId } }) {
    ran.push(toolName);
    chat.addToolOutput({ tool: toolName, toolCallId, output: "Oslo" });
  },
  onError: broken.resolve,
});
const show = async () => {
  await ai.validateUIMessages({ messages: chat.messages });
  const lines = chat.messages.flatMap(({ role, parts }) =>
    parts.flatMap((part) => {
      if (ai.isToolUIPart(part)) return `${ai.getToolName(part)}: ${JSON.stringify(part.output)}`;
      return part.text ? `${part.type === "text" ? role : part.type}: ${part.text}` : [];
    }),
  );
  console.log(JSON.stringify(lines));
};
const until = async (find) => {
  while (!find()) await new Promise((resolve) => setTimeout(resolve, 10));
  return find();
};
const part = (test) => () => chat.lastMessage.parts.find(test);

await chat.sendMessage({ text: "Refund 7" });
const { approval } = await until(part((each) => each.state === "approval-requested"));
await until(() => chat.status === "ready");
chat.addToolApprovalResponse({ id: approval.id, approved: true });
await until(part((each) => each.text === "Done"));
console.log('"restart"');
await broken.promise;
await once(process.stdin, "data");
process.stdin.destroy();
await chat.resumeStream();
await chat.resumeStream(); // a reply that it already has must not be doubled
await show();

await chat.sendMessage({ text: "Tanks" });
await chat.sendMessage({ text: "Thanks", messageId: chat.messages.at(-2).id });
await chat.regenerate();
await show();
console.log(JSON.stringify(ran));
