// The exact prompt that each chosen model would read, token by token.
import { tokenize } from "./api.js";
import { byId, element } from "./dom.js";
import { chosenCards, loadedCard, refreshModels } from "./models.js";
import { requestFor } from "./requests.js";

async function promptView(question, card) {
  const { body } = requestFor(question, await loadedCard(card));
  const { tokens, count, max_model_len } = await tokenize({
    ...body,
    logprobs: null,
    top_logprobs: null,
    with_pieces: true,
  });
  const [encoder, decoder] = [new TextEncoder(), new TextDecoder()];
  const spans = tokens.map(({ id, piece }) => {
    const bytes = typeof piece === "string" ? encoder.encode(piece) : Uint8Array.from(piece);
    return element("span", { title: `Token ${id}` }, [decoder.decode(bytes, { stream: true })]);
  });
  const size = `${count.toLocaleString("en")} of ${max_model_len.toLocaleString("en")} tokens`;
  return element("section", {}, [
    element("p", {}, [`${card.id} · ${size}`]),
    element("pre", { tabIndex: 0 }, spans),
  ]);
}

export async function showPrompt(question) {
  const holder = element("div", {}, ["Tokenising…"]);
  byId("prompt-text").replaceChildren(holder);
  byId("prompt").showModal();
  try {
    await refreshModels();
    holder.replaceChildren(...(await Promise.all(chosenCards().map((card) => promptView(question, card)))));
  } catch (error) {
    holder.replaceChildren(error.message);
  }
}
