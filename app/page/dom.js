// Strings only ever become text nodes, so nothing that a user or a model writes can become markup.
export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

export function button(label, onclick) {
  return element("button", { type: "button", className: "quiet", onclick }, [label]);
}

export function copyButton(text) {
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // Over plain HTTP, only localhost has the clipboard API.
      document.addEventListener(
        "copy",
        (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault()),
        { once: true },
      );
      document.execCommand("copy");
    }
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  return copy;
}

// Enter submits and Shift+Enter breaks the line. The box grows with its text.
export function asMessageBox(box) {
  const grow = () => {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
  };
  box.addEventListener("input", grow);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
  return grow;
}
