// The page's only calls, both to the public API.
import { load, save } from "./storage.js";

const UNREACHABLE = "The server cannot be reached. Check that it is still running.";
const PLAIN_WORDS = {
  context_length_exceeded:
    "This chat is longer than the model can read. Shorten your message, or start a new chat.",
  queue_full: "The server is busy. Try again in a moment.",
};
let key = load("key", "");

function askForKey() {
  const dialog = document.getElementById("key");
  const field = dialog.querySelector("input");
  document.getElementById("key-refused").hidden = !key;
  field.value = "";
  dialog.showModal();
  // Escape closes the dialog unchecked, and a key that no header can hold would fail every later call.
  const typed = () => (field.checkValidity() ? field.value.trim() : "");
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(typed()), { once: true }),
  );
}

async function call(path, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    key = await askForKey();
    save("key", key);
    if (key) return call(path, options);
    throw new Error("This server needs an API key.");
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Error(
    PLAIN_WORDS[error?.code] ?? error?.message ?? `The server answered with status ${response.status}.`,
  );
}

export async function fetchModel() {
  return (await (await call("models")).json()).data[0];
}

export async function* streamReply(request, signal) {
  const response = await call("chat/completions", {
    method: "POST",
    body: JSON.stringify({ ...request, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply was over.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line === ": queued") yield { queued: true };
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
