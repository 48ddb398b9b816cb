// The list of chats.
import { allChats } from "./chats.js";
import { button, byId, element } from "./dom.js";

const TITLE_CHARACTERS = 80;
const [list, toggle] = ["chats", "toggle-chats"].map(byId);
let drawnFor = "";

const setOpen = (isOpen) => (toggle.ariaExpanded = String(isOpen));
toggle.onclick = () => setOpen(toggle.ariaExpanded !== "true");
list.onclick = ({ target }) => target.href && setOpen(false);

export function drawChats(openChat, onDelete) {
  const chats = allChats().map(({ id, title }) => ({
    id,
    title: title.trim().slice(0, TITLE_CHARACTERS) || "Untitled",
  }));
  const state = JSON.stringify([openChat, chats]);
  if (state === drawnFor) return;
  drawnFor = state;
  const rows = chats.map(({ id, title }) =>
    element("li", {}, [
      element("a", { href: `#${id}`, ariaCurrent: id === openChat ? "page" : null }, [title]),
      button("×", () => onDelete(id), "Delete chat"),
    ]),
  );
  list.replaceChildren(...rows);
}
