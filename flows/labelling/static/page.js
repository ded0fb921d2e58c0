import { drawPair } from "./cards.js";
import { cancelKey, listenForKeys } from "./keys.js";

const RETRY_MS = 1000;
const POLL_MS = 2000;
// A server that takes longer than this is mentioned.
const SLOW_MS = 1500;
// The buttons rest for this long after a new pair appears. A second click or tap was not meant for that pair.
const SETTLE_MS = 500;
const RECEIPTS = {
  left: "Saved: A is better.",
  right: "Saved: B is better.",
  tie: "Saved: a tie.",
  both_bad: "Saved: both are bad.",
  skip: "Skipped. That pair stays open for others.",
};
const byId = (id) => document.getElementById(id);
const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));
const token = new URLSearchParams(location.search).get("token");

// Each tab has a name of its own. The last one is offered in a new tab.
let labeller = sessionStorage.getItem("labeller");
let turn = null;
let guidelines = "";
let isBusy = false;
let isPlain = false;
// Counts what the person has done, so that the answer to an earlier poll can be told to be stale.
let actions = 0;

function say(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

// The guidelines are open when they are new to this page.
function drawGuidelines() {
  byId("guidelines").hidden = !turn?.guidelines;
  if (!turn || turn.guidelines === guidelines) return;
  guidelines = turn.guidelines;
  byId("guidelines-text").innerHTML = guidelines;
  for (const block of byId("guidelines-text").children) block.dir = "auto";
  for (const link of byId("guidelines-text").querySelectorAll("a")) link.target = "_blank";
  byId("guidelines").open = true;
}

function draw() {
  const pair = turn?.pair;
  byId("welcome").hidden = Boolean(labeller);
  byId("status").hidden = byId("buttons").hidden = !turn;
  byId("pair").hidden = !pair;
  byId("finished").hidden = !turn || Boolean(pair);
  drawGuidelines();
  if (!turn) return;
  byId("rename").textContent = labeller;
  byId("plain").setAttribute("aria-pressed", isPlain);
  Object.assign(byId("bar"), { max: turn.total || 1, value: turn.done });
  byId("progress").textContent = `${turn.done} of ${turn.total} judged, ${turn.own} by you`;
  byId("awaited").textContent = turn.awaited;
  byId("unskip").hidden = !turn.skipped;
  byId("unskip").textContent = `Look again at what you skipped (${turn.skipped})`;
  if (pair) drawPair(pair, isPlain);
}

function setBusy(busy) {
  isBusy = busy;
  document.querySelectorAll("[data-choice]").forEach((button) => (button.disabled = busy || !turn?.pair));
  byId("undo").disabled = busy || !turn?.last;
  byId("rename").disabled = byId("unskip").disabled = busy;
}

// Sends until the server has answered. It stores a choice that it gets twice only once.
async function post(action, details = {}) {
  const options = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ labeller, ...details }),
  };
  const unsaved = action === "next" ? "" : "Your choice is not saved yet. ";
  for (;;) {
    let problem = "The server does not answer.";
    const slow = setTimeout(() => say(`The server is busy. ${unsaved}Waiting…`), SLOW_MS);
    try {
      const response = await fetch(`api/${action}?token=${encodeURIComponent(token)}`, options);
      if (response.status === 403) return { refusal: await response.text() };
      const reply = await response.json();
      if (response.ok) return { reply };
      if (response.status < 500) return { refusal: reply.detail };
      problem = reply.detail;
    } catch {
      // tried again below
    } finally {
      clearTimeout(slow);
    }
    say(`${problem} ${unsaved}Trying again…`);
    await pause(RETRY_MS);
  }
}

async function show(next) {
  const isOther = next?.pair?.id !== turn?.pair?.id;
  cancelKey();
  turn = next;
  if (!turn) labeller = null;
  byId("comment").readOnly = false;
  if (isOther) byId("comment").value = turn?.comment ?? "";
  setBusy(true);
  draw();
  if (isOther) scrollTo(0, 0);
  if (turn) await pause(SETTLE_MS);
  setBusy(false);
}

async function send(action, details = {}, receipt = "") {
  if (isBusy) return;
  actions += 1;
  setBusy(true);
  byId("comment").readOnly = true;
  byId("receipt").textContent = "";
  const { reply, refusal } = await post(action, details);
  // After a refused choice, the next pair may still be served.
  const next = reply ?? (await post("next")).reply ?? null;
  say(refusal ?? "");
  if (reply) byId("receipt").textContent = receipt;
  await show(next);
}

function choose(choice) {
  const comment = byId("comment").value.toWellFormed().trim();
  byId("guidelines").open = false;
  send("choose", { pair: turn.pair.id, choice, comment }, RECEIPTS[choice] + (comment && " Your comment is saved."));
}

// Asks for a pair while there is none. It never holds a button up, and never replaces a pair on screen.
async function poll() {
  for (;;) {
    await pause(POLL_MS);
    if (!turn || turn.pair || isBusy) continue;
    const before = actions;
    const notice = byId("notice").textContent;
    const { reply, refusal } = await post("next");
    if (actions !== before) continue;
    say(refusal ?? notice);
    if (reply?.pair) {
      await show(reply);
    } else if (reply) {
      turn = reply;
      draw();
      setBusy(false);
    }
  }
}

function askForName() {
  actions += 1;
  labeller = turn = null;
  cancelKey();
  draw();
  byId("name").value = localStorage.getItem("labeller") ?? "";
  byId("name").focus();
}

byId("welcome").addEventListener("submit", (event) => {
  event.preventDefault();
  labeller = byId("name").value.trim();
  [sessionStorage, localStorage].forEach((storage) => storage.setItem("labeller", labeller));
  byId("name").blur();
  send("next");
});
byId("rename").addEventListener("click", askForName);
byId("undo").addEventListener("click", () => {
  send("undo", { judgement: turn.last }, "Your last choice is taken back. This is its pair.");
});
byId("unskip").addEventListener("click", () => send("unskip"));
byId("comment-label").addEventListener("click", () => byId("comment").focus());
byId("plain").addEventListener("click", () => {
  isPlain = !isPlain;
  draw();
});
document.querySelectorAll("[data-choice]").forEach((button) => {
  button.addEventListener("click", () => {
    button.blur(); // or the space bar, meant to scroll, would press it again
    choose(button.dataset.choice);
  });
});
listenForKeys(say);
poll();

if (labeller) send("next");
else askForName();
