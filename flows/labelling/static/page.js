"use strict";

const RETRY_MS = 1000;
const POLL_MS = 10000;
const byId = (id) => document.getElementById(id);
const token = new URLSearchParams(location.search).get("token");

// Each tab has a name of its own. The last one is offered in a new tab.
let labeller = sessionStorage.getItem("labeller");
let turn = null;
let isBusy = false;
let isPlain = false;

function say(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

function card(title, message) {
  const article = document.createElement("article");
  article.appendChild(document.createElement("h2")).textContent = title;
  const body = article.appendChild(document.createElement("div"));
  body.dir = "auto";
  body.className = isPlain ? "text plain" : "text";
  if (isPlain) body.textContent = message.text;
  else body.innerHTML = message.html; // the server has escaped all that a model or a prompt wrote
  return article;
}

function draw() {
  const pair = turn?.pair;
  byId("welcome").hidden = Boolean(labeller);
  byId("status").hidden = byId("buttons").hidden = !turn;
  byId("pair").hidden = !pair;
  byId("finished").hidden = !turn || Boolean(pair);
  if (!turn) return;
  byId("rename").textContent = labeller;
  byId("plain").setAttribute("aria-pressed", isPlain);
  Object.assign(byId("bar"), { max: turn.total || 1, value: turn.done });
  byId("progress").textContent = `${turn.done} of ${turn.total} judged, ${turn.own} by you`;
  if (!pair) return;
  byId("prompt").replaceChildren(...pair.prompt.map((message) => card(message.role, message)));
  pair.answers.forEach((answer, side) => {
    const title = `Answer ${"AB"[side]}${answer.cut_off ? " (cut off at the length limit)" : ""}`;
    byId(["left", "right"][side]).replaceChildren(card(title, answer));
  });
}

function setBusy(busy) {
  isBusy = busy;
  document.querySelectorAll("[data-choice]").forEach((button) => (button.disabled = busy || !turn?.pair));
  byId("undo").disabled = busy || !turn?.last;
  byId("rename").disabled = busy;
}

// Sends until the server has answered. It stores a choice that it gets twice only once.
async function post(action, details) {
  const body = JSON.stringify({ labeller, ...details });
  for (;;) {
    let problem = "The server does not answer.";
    try {
      const options = { method: "POST", headers: { "Content-Type": "application/json" }, body };
      const response = await fetch(`api/${action}?token=${encodeURIComponent(token)}`, options);
      if (response.status === 403) return { refusal: await response.text() };
      const reply = await response.json();
      if (response.ok) return { reply };
      if (response.status < 500) return { refusal: String(reply.detail) };
      problem = reply.detail;
    } catch {
      // tried again below
    }
    say(`${problem} ${action === "next" ? "" : "Your choice is not saved yet. "}Trying again…`);
    await new Promise((resume) => setTimeout(resume, RETRY_MS));
  }
}

async function send(action, details = {}) {
  if (isBusy) return;
  setBusy(true);
  const { reply, refusal } = await post(action, details);
  say(refusal ?? "");
  // After a refused choice, the next pair may still be served.
  turn = reply ?? (await post("next", {})).reply ?? null;
  if (!turn) labeller = null;
  draw();
  setBusy(false);
  if (action !== "next") scrollTo(0, 0);
}

function askForName() {
  labeller = turn = null;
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
byId("undo").addEventListener("click", () => send("undo", { judgement: turn.last }));
byId("plain").addEventListener("click", () => {
  isPlain = !isPlain;
  draw();
});
document.querySelectorAll("[data-choice]").forEach((button) => {
  button.addEventListener("click", (event) => {
    // The second click of a double click would land on a pair that has not been read.
    if (event.detail < 2) send("choose", { pair: turn.pair.id, choice: button.dataset.choice });
  });
});
document.addEventListener("keydown", (event) => {
  if (!turn || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const hasKey = (button) => button.dataset.key === event.key.toLowerCase();
  const button = [...document.querySelectorAll("[data-key]")].find(hasKey);
  if (button) {
    event.preventDefault();
    button.click();
  }
});
setInterval(() => turn && !turn.pair && send("next"), POLL_MS);

if (labeller) send("next");
else askForName();
