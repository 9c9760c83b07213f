import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses as hasApprovals,
  lastAssistantMessageIsCompleteWithToolCalls as hasResults,
} from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

const api = "/agents/api/v1/ai-sdk/support";
const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
const tools = { time_zone: { description: "The user's time zone." } };
const transport = new DefaultChatTransport({ api, headers, body: { tools } });

// The tab keeps its chat, so a reload picks up the reply where it is.
const id = (sessionStorage.chat ??= crypto.randomUUID());
const kept = JSON.parse(sessionStorage.messages ?? "[]");

function Chat() {
  const [text, setText] = useState("");
  const [edited, setEdited] = useState();
  const chat = useChat({
    id,
    transport,
    messages: kept,
    resume: true,
    sendAutomaticallyWhen: (state) => hasApprovals(state) || hasResults(state),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName !== "time_zone") return;
      const output = Intl.DateTimeFormat().resolvedOptions().timeZone;
      chat.addToolOutput({ tool: toolName, toolCallId, output });
    },
  });
  useEffect(() => void (sessionStorage.messages = JSON.stringify(chat.messages)), [chat.messages]);
  const isBusy = chat.status === "submitted" || chat.status === "streaming";

  function send(event) {
    event.preventDefault();
    chat.sendMessage({ text, messageId: edited });
    setText("");
    setEdited(undefined);
  }

  function edit(message) {
    setText(message.parts[0].text);
    setEdited(message.id);
  }

  // `chat.stop()` would only hang up, and a run outlives its connection.
  const stop = () => fetch(`${api}/${id}/stream`, { method: "DELETE", headers });

  return (
    <>
      <h1>Order support</h1>
      {chat.messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, place) => (
            <Part key={place} part={part} decide={chat.addToolApprovalResponse} />
          ))}
          {message.role === "user" && <button onClick={() => edit(message)}>Edit</button>}
        </article>
      ))}
      {chat.error && (
        <p role="alert">
          {chat.error.message} <button onClick={() => chat.resumeStream()}>Reconnect</button>
        </p>
      )}
      <form onSubmit={send}>
        <input aria-label="Message" required value={text} onChange={(e) => setText(e.target.value)} />
        <button disabled={isBusy}>Send</button>
        <button type="button" disabled={!isBusy} onClick={stop}>Stop</button>
      </form>
    </>
  );
}

function Part({ part, decide }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (!isToolUIPart(part)) return null;
  const result = part.state === "output-denied" ? "Refused" : (part.errorText ?? part.output);
  return (
    <p>
      <code>{getToolName(part)} {JSON.stringify(part.input)}</code> {JSON.stringify(result)}
      {part.state === "approval-requested" && (
        <>
          <button onClick={() => decide({ id: part.approval.id, approved: true })}>Approve</button>
          <button onClick={() => decide({ id: part.approval.id, approved: false })}>Refuse</button>
        </>
      )}
    </p>
  );
}

createRoot(document.getElementById("chat")).render(<Chat />);
