// Text from the user, the model or the server reaches the page only through textContent.

const HUES = [150, 250, 75, 330, 25, 200];
const element = (id) => document.getElementById(id);
const copy = (id) => element(id).content.firstElementChild.cloneNode(true);

const hues = new Map();
let messages = [];
let running = null; // the AbortController of the answer in progress

/** A token's span, or an entry of the legend. A source of null is the model itself. */
function painted(tag, text, source) {
  const node = document.createElement(tag);
  node.textContent = text;
  if (source !== null) {
    node.className = "guess";
    node.title = `Guessed by ${source}`;
    node.style.setProperty("--hue", hueOf(source));
  }
  return node;
}

function hueOf(source) {
  if (!hues.has(source)) {
    hues.set(source, HUES[hues.size % HUES.length]);
    element("legend").append(painted("li", source, source));
  }
  return hues.get(source);
}

function showError(node, message) {
  node.textContent = message;
  node.hidden = false;
}

function setRunning(controller) {
  running = controller;
  element("stop").hidden = !running;
  for (const button of document.querySelectorAll("#send, #clear, .compare")) button.disabled = Boolean(running);
}

/** Keeps the end of the chat in view, unless the reader has scrolled away from it. */
function following(change) {
  const chat = element("chat");
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 60;
  change();
  if (atEnd) chat.scrollTop = chat.scrollHeight;
}

async function* events(body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!response.ok) throw new Error((await response.json()).message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server closed the connection");
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const data of frames.map((frame) => frame.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/** One answer on the page. Speed is counted from the first token on, so a cached prompt changes nothing. */
class Run {
  text = "";
  tokens = [];
  steps = 0;
  seconds = 0;
  complete = false;
  #first = null;

  constructor(turn, title) {
    this.card = copy("run");
    this.card.querySelector("h2").textContent = title;
    following(() => turn.querySelector(".runs").append(this.card));
  }

  async stream(request) {
    const extras = { stream: true, separate_reasoning: false, return_token_ids: true, return_token_sources: true };
    setRunning(new AbortController());
    try {
      for await (const event of events({ ...request, ...extras }, running.signal)) {
        const [choice] = event.choices;
        if (choice.token_sources) following(() => this.#add(choice));
        this.complete ||= ["stop", "length"].includes(choice.finish_reason);
      }
    } catch (error) {
      if (error.name !== "AbortError") following(() => showError(this.card.querySelector(".error"), error.message));
    } finally {
      setRunning(null);
    }
  }

  #add({ token_ids: ids, token_sources: spans, delta }) {
    const now = performance.now();
    this.text += delta.content ?? "";
    this.card.querySelector(".answer").append(...spans.map(({ text, source }) => painted("span", text, source)));
    this.tokens.push(...ids);
    this.#first ??= { time: now, tokens: ids.length };
    this.seconds = (now - this.#first.time) / 1000;

    // Each step ends with a token of the model's own, unless a stop cut it short. The first token took no step.
    const sources = spans.slice(0, ids.length).map(({ source }) => source);
    this.steps += sources.filter((source) => source === null).length;
    const steps = this.steps - 1 + (sources.at(-1) === null ? 0 : 1);
    const show = (name, value) => (this.card.querySelector(`.${name}`).textContent = value);
    show("tokens", this.tokens.length);
    if (steps > 0) show("per-step", ((this.tokens.length - 1) / steps).toFixed(2));
    if (this.seconds > 0) {
      show("speed", ((this.tokens.length - this.#first.tokens) / this.seconds).toFixed(1));
      show("time", this.seconds.toFixed(2));
    }
  }
}

async function ask(question) {
  const request = {
    messages: [...messages, { role: "user", content: question }],
    temperature: element("temperature").valueAsNumber,
    max_tokens: element("max-tokens").valueAsNumber,
    seed: element("seed").value ? element("seed").valueAsNumber : crypto.getRandomValues(new Uint32Array(1))[0],
  };
  const turn = copy("turn");
  turn.querySelector(".question").textContent = question;
  element("chat").append(turn);
  turn.scrollIntoView({ block: "end" });

  const run = new Run(turn, "With speculation");
  await run.stream(request);
  if (run.text) messages = [...request.messages, { role: "assistant", content: run.text }];
  const button = turn.querySelector(".compare");
  button.onclick = () => compare(turn, request, run);
  following(() => (button.hidden = !run.complete));
}

async function compare(turn, request, speculated) {
  turn.querySelectorAll(".run")[1]?.remove();
  const plain = new Run(turn, "Without speculation");
  await plain.stream({ ...request, speculative: false });
  if (!plain.complete) return;

  const same = String(plain.tokens) === String(speculated.tokens);
  const times = `${speculated.seconds.toFixed(2)} s with speculation, ${plain.seconds.toFixed(2)} s without`;
  const ratio = plain.seconds && speculated.seconds ? ` (${(plain.seconds / speculated.seconds).toFixed(2)}×)` : "";
  const verdict = turn.querySelector(".verdict");
  turn.querySelector(".compare").hidden = true;
  verdict.classList.toggle("differs", !same);
  verdict.textContent = `${same ? `The same ${plain.tokens.length} tokens` : "The tokens differ"}: ${times}${ratio}`;
}

element("form").onsubmit = (event) => {
  event.preventDefault();
  const question = element("prompt").value;
  if (running || !question.trim()) return;
  element("prompt").value = "";
  ask(question);
};
element("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    element("form").requestSubmit();
  }
};
element("stop").onclick = () => running?.abort();
element("clear").onclick = () => {
  messages = [];
  for (const turn of document.querySelectorAll(".turn")) turn.remove();
};

element("legend").append(painted("li", "the model itself", null));
try {
  const response = await fetch("server_info");
  const info = await response.json();
  if (!response.ok) throw new Error(info.message);
  element("model").textContent = info.served_model_name;
  info.speculative_drafters.forEach(hueOf);
  if (info.simulated) showError(element("notice"), info.simulated);
} catch (error) {
  showError(element("notice"), error.message);
}
