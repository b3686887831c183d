// Holds what all pages share, and sends their buttons to the admin API. Data is only ever set as text.
"use strict";

const root = document.documentElement;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// Before the first paint, so that the page does not flash.
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function toggleTheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = localStorage.theme = (root.dataset.theme ?? dark) === "dark" ? "light" : "dark";
}

let noticeTimer;
function say(text) {
  one("#notice").textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (one("#notice").textContent = ""), 2500 + 40 * text.length);
}

// The Idempotency-Key of each request that got no clear answer, so that trying again is safe.
const unanswered = new Map();

function keyFor(request) {
  const random = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
  if (!unanswered.has(request)) unanswered.set(request, random());
  return unanswered.get(request);
}

async function send(method, url, body, more = {}) {
  const form = body instanceof FormData;
  const sent = body === undefined || form ? body : JSON.stringify(body);
  const described = form ? [...body].map(([name, value]) => [name, value.name ?? value, value.lastModified]) : sent;
  const request = JSON.stringify([method, url, described]);
  const headers = { "X-CSRF-Token": one("meta[name=csrf]").content, "Idempotency-Key": keyFor(request), ...more };
  const lost = () => {
    throw new Error("The gateway did not answer, so this may not have been done. It is safe to try again.");
  };
  const reply = await fetch(url, { method, headers, body: sent }).catch(lost);
  if (reply.status === 401) await leave(location.href);
  const answer = reply.status === 204 ? null : await reply.json().catch(lost);
  if (reply.status < 500) unanswered.delete(request);
  if (!reply.ok) throw new Error(answer.detail);
  return { answer, tag: reply.headers.get("ETag") };
}

const api = async (...request) => (await send(...request)).answer;

// The old page stays until the new one has loaded. Whoever awaits this stays busy for that long.
function leave(url) {
  if (url === location.href) location.reload();
  else location.assign(url);
  return new Promise((resolve) => addEventListener("pageshow", resolve, { once: true }));
}

// Buttons

function showToken(place, token) {
  for (const blank of all("[data-blank=TOKEN]", place)) {
    blank.textContent = token;
    one("p", blank.closest(".address")).hidden = true;
  }
  one("#new-token code").textContent = token;
  one("#new-token").hidden = false;
}

async function act(button) {
  const { post, confirm: question, done, then } = button.dataset;
  if (question && !confirm(question)) return;
  const answer = await api("POST", post);
  if (then) return leave(then);
  if ("token" in button.dataset) {
    showToken(button.closest("[data-rotates]"), answer.token);
  } else if ("cancel" in button.dataset) {
    // The run's other cycles may go on.
    const ended = answer.status !== "RUNNING" || answer.triggers.some(({ id }) => id === button.dataset.cancel);
    say(ended ? "Cancelled" : "Not cancelled yet. The request stands until the runner answers.");
  } else say(done);
  await refresh();
}

const PAST = { Retry: "Retried", Replay: "Replayed", Discard: "Discarded", Erase: "Erased" };
const ERASING = "Body, headers, labels, output, errors and result go for good, also those of replays, originals and alarms. What waits is discarded. Events that it has emitted stay.";
const AFRESH = "Steps that have succeeded are done again, with new idempotency keys.";

function question({ verb, about }, { fromStart, ids, ...filter }, found, flows) {
  const parts = Object.entries(filter).filter(([, value]) => String(value ?? ""));
  const spelled = parts.map(([name, value]) => `${name} ${[value].flat().join(" and ")}`);
  const count = `${found.count.toLocaleString("en")} trigger${found.count === 1 ? "" : "s"}`;
  const isOne = ids && verb !== "Erase";
  const lines = [
    isOne ? `${verb} this trigger${flows.length ? ` for ${flows.join(", ")}` : ""}?` : `${verb} ${count}?`,
    !ids && (about ?? `Filter: ${spelled.join(", ")}`),
    found.passedOver.length && `Further matches that it does not apply to: ${found.passedOver.length}`,
    fromStart && AFRESH,
    verb === "Erase" && ERASING,
    found.question,
  ];
  return lines.filter(Boolean).join("\n");
}

async function take(button) {
  const { post, verb } = button.dataset;
  const selection = JSON.parse(button.dataset.selection);
  const found = await api("POST", post, { ...selection, dryRun: true });
  const why = found.passedOver.length ? ` The first match is passed over: ${found.passedOver[0].reason}.` : "";
  if (!found.count) return say(`There is nothing to ${verb.toLowerCase()}.${why}`);
  const ids = found.items.map((item) => item.id);
  const flows = [...new Set(found.items.flatMap((item) => item.flows))];
  if (("ask" in button.dataset || found.question) && !confirm(question(button.dataset, selection, found, flows))) return;
  // Only those that were counted, and only if they still match. An erasure has counted relatives that do not.
  const counted = { ...selection, ids, flows, once: !selection.ids, again: Boolean(found.question) };
  const answer = await api("POST", post, verb === "Erase" ? { ids } : counted);
  const replay = selection.ids && answer.items[0].triggerIds[0];
  if (replay) return leave(`/triggers/${replay}`);
  const passed = answer.passedOver.length ? `. Passed over: ${answer.passedOver.length}` : "";
  const report = selection.ids && verb !== "Erase" ? PAST[verb] : `${PAST[verb]}: ${answer.count}${passed}`;
  // Neither a payload nor the hits of a text search are live, and they must not outlast this.
  if (verb === "Erase" || selection.q) {
    sessionStorage.report = report;
    return leave(location.href);
  }
  say(report);
  await refresh();
}

// By what they do, since a refresh replaces the buttons themselves.
const busy = new Set();

async function press(button) {
  const action = [button.dataset.post, button.dataset.selection].join();
  if (busy.has(action)) return;
  busy.add(action);
  button.ariaBusy = "true";
  try {
    await (button.dataset.verb ? take : act)(button);
  } finally {
    busy.delete(action);
    button.ariaBusy = null;
  }
}

async function copy(button) {
  const text = button.previousElementSibling;
  const toFillIn = one(".address > p:not([hidden])", button.parentNode)?.textContent ?? "";
  // Browsers offer the clipboard only over HTTPS and on localhost.
  if (!navigator.clipboard) {
    getSelection().selectAllChildren(text);
    return say(`Selected. Copy it with your keyboard. ${toFillIn}`);
  }
  await navigator.clipboard.writeText(button.dataset.copy || text.textContent);
  say(toFillIn ? `Copied. ${toFillIn}` : "Copied");
}

document.addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  // The first click of a double click may have been answered already, or have changed the button.
  if (event.detail > 1 && (button.dataset.post || button.type === "submit")) return event.preventDefault();
  try {
    if (button.id === "theme") toggleTheme();
    if ("copy" in button.dataset) await copy(button);
    if (button.dataset.post) await press(button);
  } catch (error) {
    say(error.message);
  }
});
