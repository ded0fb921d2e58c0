// Keyboard shortcuts. A key counts only if it is pressed alone, so a double press counts once and typing not at all.

// How long a key waits to see whether it begins a word.
const ALONE_MS = 450;
// The silence that a key needs before it: after a shortcut, and after typing.
const AFTER_SHORTCUT_MS = 600;
const AFTER_TYPING_MS = 1500;

// The control whose key was pressed, and the timer that will click it.
let waiting = null;
let lastLetter = "";
// The time from which a key counts as pressed alone.
let quietFrom = 0;
let isTyping = false;

// Returns the letter on the key or, on a layout that is not Latin, the letter that QWERTY has in that place.
function letterOf(event) {
  if (/^[\p{Script=Latin} -~]$/u.test(event.key)) return event.key.toLowerCase();
  if (event.code.startsWith("Key")) return event.key === "Dead" ? "dead" : event.code.slice(3).toLowerCase();
  const isOneCharacter = [...event.key].length === 1;
  return isOneCharacter || event.key === "Backspace" ? event.key : "";
}

// Forgets a key that is still waiting. It must not act on another pair than the one that it was pressed for.
export function cancelKey() {
  clearTimeout(waiting?.timer);
  waiting?.control.classList.remove("pressed");
  waiting = null;
}

// Clicks a control, unless another key follows at once.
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

    const controls = [...document.querySelectorAll("[data-key]")];
    const control = controls.find((element) => element.dataset.key === letter);
    isTyping = !isAlone && (isTyping || letter !== lastLetter);
    lastLetter = letter;
    const isShortcut = control && !isTyping;
    quietFrom = event.timeStamp + (isShortcut ? AFTER_SHORTCUT_MS : AFTER_TYPING_MS);

    if (isTyping) {
      cancelKey();
      say("That looked like typing, so the keys did nothing. To write a comment, click its box.");
    } else if (isAlone && control?.checkVisibility() && !control.disabled) {
      event.preventDefault();
      press(control);
    }
  });
}
