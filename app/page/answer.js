// An answer that is under way. Nothing in its chat changes until the first of its replies has begun.
import { streamChunks } from "./api.js";
import { choose, discard, isStored, keep, newTurn } from "./chats.js";
import { chosenCards, loadedCard, refreshModels } from "./models.js";
import { addChunk, requestFor } from "./requests.js";

// What has come so far is saved this often, for other tabs and in case this one is closed.
const SAVE_MS = 1000;

export class Answer {
  status = "Reading…";
  hasBegun = false;
  isSaved = true;
  #controller = new AbortController();
  #savedAt = 0;

  // `question` is a user's turn. An edited one is not stored yet.
  constructor(question, onProgress) {
    Object.assign(this, { question, onProgress });
  }

  stop() {
    this.#controller.abort();
  }

  // Throws what went wrong, unless it was stopped.
  async run() {
    const { signal } = this.#controller;
    try {
      await refreshModels({ signal });
      const cards = chosenCards();
      if (!cards.length) throw new Error("No model on this server generates text.");
      const blank = ({ id }) => ({
        model: id,
        content: "",
        reasoning: "",
        logprobs: [],
        finish: "unfinished",
      });
      this.turn = newTurn(this.question.chat, this.question.id, {
        role: "assistant",
        replies: cards.map(blank),
      });
      const results = await Promise.allSettled(
        cards.map((card, at) => this.#fill(this.turn.replies[at], card)),
      );
      this.save();
      const failed = results.find(({ status }) => status === "rejected");
      if (failed) throw failed.reason;
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  }

  save() {
    if (!this.hasBegun) return;
    this.#savedAt = Date.now();
    if (isStored(this.question)) return void (this.isSaved = keep(this.turn));
    // Its chat has been deleted, perhaps in another tab.
    discard(this.turn);
    this.stop();
  }

  async #fill(reply, card) {
    const { signal } = this.#controller;
    try {
      if (card.status !== "loaded") this.#report(`Loading ${card.id}…`);
      const model = await loadedCard(card, signal);
      Object.assign(reply, {
        step: model.step,
        reversed: model.reversed_words && !this.question.isCompletion,
      });
      const { path, body } = requestFor(this.question, model);
      for await (const chunk of streamChunks(path, body, signal)) {
        if (!chunk.queued) addChunk(reply, chunk, body.max_tokens ?? model.default_sampling.max_tokens);
        if (!this.hasBegun && (reply.content || reply.reasoning || reply.timings)) this.#begin();
        if (Date.now() > this.#savedAt + SAVE_MS) this.save();
        this.#report(chunk.queued ? "Waiting for a free place…" : statusOf(reply));
      }
    } catch (error) {
      if (!reply.timings) reply.finish = signal.aborted ? "stopped" : error.isLost ? "lost" : "failed";
      throw error;
    }
  }

  #begin() {
    this.hasBegun = true;
    if (this.question.replaces && isStored({ id: this.question.replaces })) choose(this.question);
    if (isStored(this.question)) choose(this.turn);
    this.save();
  }

  #report(status) {
    this.status = status;
    this.onProgress();
  }
}

const statusOf = ({ content, reasoning }) => (content ? "Writing…" : reasoning ? "Thinking…" : "Reading…");
