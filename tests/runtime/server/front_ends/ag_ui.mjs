// Drives the shop with @ag-ui/client, as CopilotKit does, and prints what the user would see.
import { once } from "node:events";
import { HttpAgent } from "@ag-ui/client";

const [address, token] = process.argv.slice(2);
const options = {
  url: `${address}/api/v1/ag-ui`,
  headers: { Authorization: `Bearer ${token}` },
  threadId: "a/b ✓?",
};
const agent = new HttpAgent(options);
const tools = [{ name: "locate", description: "Where the user is.", parameters: { type: "object" } }];
const show = ({ messages }) => {
  const lines = messages.flatMap((each) => [
    ...(each.content ? [`${each.role}: ${each.content}`] : []),
    ...(each.toolCalls ?? []).map((call) => `call: ${call.function.name}`),
  ]);
  console.log(JSON.stringify(lines));
};
console.error = () => {}; // it reports the connection that the restart breaks

agent.addMessage({ id: "u1", role: "user", content: "Refund 7" });
await agent.runAgent({ tools });
const resume = agent.pendingInterrupts.map(({ id }) => ({
  interruptId: id,
  status: "resolved",
  payload: { approved: true },
}));
const { newMessages } = await agent.runAgent({ tools, resume }); // CopilotKit runs only their calls
const [pending] = newMessages.flatMap((each) => each.toolCalls ?? []);
agent.addMessage({ id: "t1", role: "tool", toolCallId: pending.id, content: "Oslo" });
await agent
  .runAgent({ tools }, { onTextMessageContentEvent: () => console.log('"restart"') })
  .catch(() => {});
await once(process.stdin, "data");
process.stdin.destroy();
await agent.runAgent({ tools });
show(agent);

const before = agent.messages;
agent.addMessage({ id: "u2", role: "user", content: "Tanks" });
await agent.runAgent({ tools });
for (const _ of ["edit", "regenerate"]) {
  const kept = before.filter((each) => each.id !== "u2");
  agent.setMessages([...kept, { id: "u3", role: "user", content: "Thanks" }]);
  await agent.runAgent({ tools });
}
show(agent);

const reloaded = new HttpAgent(options);
await reloaded.runAgent();
show(reloaded);
