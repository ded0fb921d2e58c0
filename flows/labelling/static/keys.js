// Shortcuts. A key counts only if it stands alone, so that a double press counts once and a sentence not at all.

// How long a key waits to see whether it begins a word.
const ALONE_MS = 450;
// The silence that a key needs before it: after a shortcut, and after typing.
const AFTER_SHORTCUT_MS = 600;
const AFTER_TYPING_MS = 1500;

let waiting = null;
let lastLetter = "";
let quietFrom = 0;
let isTyping = false;

// On a Latin layout this is the letter on the key. On any other, it is the letter that QWERTY has in that place.
function letterOf(event) {
  if (/^[\p{Script=Latin} -~]$/u.test(event.key)) return event.key.toLowerCase();
  if (event.code.startsWith("Key")) return event.key === "Dead" ? "dead" : event.code.slice(3).toLowerCase();
  return [...event.key].length === 1 || event.key === "Backspace" ? event.key : "";
}

// Forgets a key that is still waiting. It must not act on another pair than the one that it was pressed for.
export function cancelKey() {
  clearTimeout(waiting?.timer);
  waiting?.control.classList.remove("pressed");
  waiting = null;
}

function press(control) {
  const act = () => {
    cancelKey();
    control.click();
  };
  if (control.matches("label")) return act(); // what is typed next belongs in its box
  control.classList.add("pressed");
  waiting = { control, timer: setTimeout(act, ALONE_MS) };
}

// Makes each element with `data-key` follow its key. `say` tells the person why a key did nothing.
export function listenForKeys(say) {
  document.addEventListener("keydown", (event) => {
    if (event.target.matches("input, textarea")) {
      if (event.key === "Escape") event.target.blur();
      return;
    }
    const letter = letterOf(event);
    if (!letter || event.ctrlKey || event.metaKey || event.altKey) return;
    const isAlone = event.timeStamp >= quietFrom && !event.repeat;
    if (letter === " " && !waiting && (isAlone || !isTyping)) return; // it scrolls the page

    const control = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === letter);
    isTyping = !isAlone && (isTyping || letter !== lastLetter);
    lastLetter = letter;
    quietFrom = event.timeStamp + (isTyping || !control ? AFTER_TYPING_MS : AFTER_SHORTCUT_MS);
    if (isTyping) {
      cancelKey();
      say("That looked like typing, so the keys did nothing. To write a comment, click its box.");
    } else if (isAlone && control?.checkVisibility() && !control.disabled) {
      event.preventDefault();
      press(control);
    }
  });
}
