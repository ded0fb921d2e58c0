// The labelling page: it asks for a name, shows pairs, and sends the labeller's choices to the server.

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
// The server's last reply: the pair on screen, if there is one, and the progress.
let view = null;
let guidelines = "";
let isBusy = false;
let isPlain = false;
// Counts the labeller's actions, so that the reply to a poll from before the last one can be ignored.
let actions = 0;

function say(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

// Draws the guidelines, and unfolds them whenever their text is new to this page.
function drawGuidelines() {
  byId("guidelines").hidden = !view?.guidelines;
  if (!view || view.guidelines === guidelines) return;
  guidelines = view.guidelines;
  byId("guidelines-text").innerHTML = guidelines;
  for (const block of byId("guidelines-text").children) block.dir = "auto";
  for (const link of byId("guidelines-text").querySelectorAll("a")) link.target = "_blank";
  byId("guidelines").open = true;
}

function draw() {
  const pair = view?.pair;
  byId("welcome").hidden = Boolean(labeller);
  byId("status").hidden = !view;
  byId("buttons").hidden = !view;
  byId("pair").hidden = !pair;
  byId("finished").hidden = !view || Boolean(pair);
  drawGuidelines();
  if (!view) return;

  byId("rename").textContent = labeller;
  byId("plain").setAttribute("aria-pressed", isPlain);
  Object.assign(byId("bar"), { max: view.total || 1, value: view.done });
  byId("progress").textContent = `${view.done} of ${view.total} judged, ${view.own} by you`;
  byId("awaited").textContent = view.awaited;
  byId("unskip").hidden = !view.skipped;
  byId("unskip").textContent = `Look again at what you skipped (${view.skipped})`;
  if (pair) drawPair(pair, isPlain);
}

function setBusy(busy) {
  isBusy = busy;
  for (const button of document.querySelectorAll("[data-choice]")) button.disabled = busy || !view?.pair;
  byId("undo").disabled = busy || !view?.last;
  byId("rename").disabled = busy;
  byId("unskip").disabled = busy;
}

// Posts until the server answers, and returns its `reply` or its `refusal`. A choice that arrives twice counts once.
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

// Shows a reply of the server. Without one, the page asks for a name again.
async function show(next) {
  const isNewPair = next?.pair?.id !== view?.pair?.id;
  cancelKey();
  view = next;
  if (!view) labeller = null;
  byId("comment").readOnly = false;
  if (isNewPair) byId("comment").value = view?.comment ?? "";
  setBusy(true);
  draw();
  if (isNewPair) scrollTo(0, 0);
  if (view) await pause(SETTLE_MS);
  setBusy(false);
}

// Carries out an action of the labeller, and shows what comes next. `receipt` confirms that it worked.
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
  let receipt = RECEIPTS[choice];
  if (comment) receipt += " Your comment is saved.";
  send("choose", { pair: view.pair.id, choice, comment }, receipt);
}

// Asks for a pair while there is none. It never holds a button up, and never replaces a pair on screen.
async function poll() {
  for (;;) {
    await pause(POLL_MS);
    if (!view || view.pair || isBusy) continue;
    const before = actions;
    const notice = byId("notice").textContent;
    const { reply, refusal } = await post("next");
    if (actions !== before) continue;
    say(refusal ?? notice);
    if (reply?.pair) {
      await show(reply);
    } else if (reply) {
      view = reply;
      draw();
      setBusy(false);
    }
  }
}

function askForName() {
  actions += 1;
  labeller = null;
  view = null;
  cancelKey();
  draw();
  byId("name").value = localStorage.getItem("labeller") ?? "";
  byId("name").focus();
}

byId("welcome").addEventListener("submit", (event) => {
  event.preventDefault();
  labeller = byId("name").value.trim();
  sessionStorage.setItem("labeller", labeller);
  localStorage.setItem("labeller", labeller);
  byId("name").blur();
  send("next");
});
byId("rename").addEventListener("click", askForName);
byId("undo").addEventListener("click", () => {
  send("undo", { judgement: view.last }, "Your last choice is taken back. This is its pair.");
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
