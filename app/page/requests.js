// What is sent to a model for a user's turn, and what its chunks add to a reply.
import { parentOf, pathTo } from "./chats.js";
import { samplingFields, showsProbabilities, systemMessagesFor } from "./settings.js";

const ALTERNATIVES = 5;
// A base model seldom ends by itself, and the API's own default of 16 tokens shows too little.
const COMPLETION_TOKENS = 256;

// Side by side, each model goes on from its own earlier replies.
function messageFor(turn, model) {
  if (turn.role === "user") return { role: "user", content: turn.content };
  const said = turn.replies.filter(({ content }) => content);
  const reply = said.find((each) => each.model === model.id) ?? said[0];
  return { role: "assistant", content: reply?.content ?? "" };
}

export function requestFor(question, model) {
  const body = { model: model.id, ...samplingFields() };
  if (question.isCompletion) {
    body.prompt = question.content;
    body.max_tokens ??= model.default_sampling.max_tokens ?? COMPLETION_TOKENS;
    if (showsProbabilities()) body.logprobs = ALTERNATIVES;
    return { path: "v1/completions", body };
  }
  const isChat = (turn) => !(turn.role === "user" ? turn : parentOf(turn))?.isCompletion;
  const history = pathTo(question).filter(isChat);
  body.messages = [...systemMessagesFor(model), ...history.map((turn) => messageFor(turn, model))];
  if (showsProbabilities()) Object.assign(body, { logprobs: true, top_logprobs: ALTERNATIVES });
  return { path: "v1/chat/completions", body };
}

// A completion spells a part of a character as bytes:\xe2\x82.
function bytesOf(token) {
  const escaped = token.match(/^bytes:((?:\\x[\da-f]{2})+)$/)?.[1];
  if (!escaped) return [...new TextEncoder().encode(token)];
  return escaped
    .split("\\x")
    .slice(1)
    .map((digits) => parseInt(digits, 16));
}

function logprobsIn({ logprobs }) {
  if (!logprobs?.tokens) return logprobs?.content ?? [];
  return logprobs.tokens.map((token, at) => ({
    bytes: bytesOf(token),
    logprob: logprobs.token_logprobs[at],
    top_logprobs: Object.entries(logprobs.top_logprobs[at]).map(([token, logprob]) => ({ token, logprob })),
  }));
}

// The API says "length" both for the token limit and for a full context window.
export function addChunk(reply, { choices: [choice], timings }, tokenLimit) {
  reply.content += choice.text ?? choice.delta.content ?? "";
  reply.reasoning += choice.delta?.reasoning_content ?? "";
  reply.logprobs.push(...logprobsIn(choice));
  if (!choice.finish_reason) return;
  const fillsWindow = choice.finish_reason === "length" && timings.predicted_n < (tokenLimit ?? Infinity);
  Object.assign(reply, { finish: fillsWindow ? "window" : choice.finish_reason, timings });
}
