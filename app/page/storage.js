// The browser's storage may be full, blocked or damaged. The page then works without it.
export function load(name, fallback) {
  try {
    const value = JSON.parse(localStorage.getItem(`rushlight.${name}`));
    return value?.constructor === fallback.constructor ? value : fallback;
  } catch {
    return fallback;
  }
}

export function save(name, value) {
  try {
    localStorage.setItem(`rushlight.${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
