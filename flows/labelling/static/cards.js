// Draws a pair. All HTML in it comes from the server, which has escaped what a model or a prompt wrote.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function partsOf(parts, isPlain) {
  return parts.flatMap((part) => {
    const text = element("div", isPlain ? "text plain" : "text");
    text.innerHTML = isPlain ? part.plain : part.html;
    return part.label ? [element("h4", "", part.label), text] : [text];
  });
}

function bodyOf(message, isPlain) {
  const parts = partsOf(message.parts, isPlain);
  return parts.length ? parts : [element("p", "remark", "This message is empty.")];
}

function card(title, children) {
  return element("article", "", element("h2", "", title), ...children);
}

function answerCard(answer, letter, isPlain) {
  const turn = (message) => element("div", "turn", element("h3", "", message.title), ...bodyOf(message, isPlain));
  const children = answer.messages.length > 1 ? answer.messages.map(turn) : bodyOf(answer.messages[0], isPlain);
  if (answer.cut_off) children.push(element("p", "remark", "This answer was cut off here."));
  return card(`Answer ${letter}`, children);
}

export function drawPair(pair, isPlain) {
  const fill = (id, cards) => document.getElementById(id).replaceChildren(...cards);
  Object.assign(document.getElementById("task"), { textContent: `Task: ${pair.task}`, hidden: !pair.task });
  const toolsCard = card("Tools that the model could call", partsOf(pair.tools, isPlain));
  fill("tools", pair.tools.length ? [toolsCard] : []);
  fill("prompt", pair.prompt.map((message) => card(message.title, bodyOf(message, isPlain))));
  fill("left", [answerCard(pair.answers[0], "A", isPlain)]);
  fill("right", [answerCard(pair.answers[1], "B", isPlain)]);
}
