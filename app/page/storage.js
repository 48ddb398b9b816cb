// The browser's storage may be full, blocked or damaged. The page then works without it.
const PREFIX = "rushlight.";

function attempt(action, fallback) {
  try {
    return action();
  } catch {
    return fallback;
  }
}

export function load(name, fallback, area = "localStorage") {
  const value = attempt(() => JSON.parse(window[area].getItem(PREFIX + name)));
  return value?.constructor === fallback.constructor ? value : fallback;
}

export function save(name, value, area = "localStorage") {
  return attempt(() => (window[area].setItem(PREFIX + name, JSON.stringify(value)), true), false);
}

export function remove(name) {
  attempt(() => [localStorage, sessionStorage].forEach((area) => area.removeItem(PREFIX + name)));
}

export function namesStartingWith(start) {
  const keys = attempt(() => Object.keys(localStorage), []);
  return keys.filter((key) => key.startsWith(PREFIX + start)).map((key) => key.slice(PREFIX.length));
}

// The listener gets the name of what another tab has saved or removed.
export function onChangeElsewhere(start, listener) {
  addEventListener(
    "storage",
    ({ key }) => key?.startsWith(PREFIX + start) && listener(key.slice(PREFIX.length)),
  );
}

// These two are for what each tab has of its own. A new tab starts with what any tab kept last.
export const recall = (name, fallback) => load(name, load(name, fallback), "sessionStorage");

export function remember(name, value) {
  save(name, value, "sessionStorage");
  save(name, value);
}
