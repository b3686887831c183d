// Keeps pages live and sends their buttons to the admin API. Data is only ever set as text.
"use strict";

const root = document.documentElement;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const REFRESH_MS = 1500;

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
  const reply = await fetch(url, { method, headers, body: sent });
  if (reply.status === 401) await leave(location.href);
  const answer = reply.status === 204 ? null : await reply.json();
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

function showTimes(within) {
  const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  for (const element of all("time", within)) {
    const more = element.dataset.style ? { fractionalSecondDigits: 3 } : { month: "short", day: "numeric" };
    const time = new Date(element.dateTime);
    // A pause can end up to a year ahead.
    if (more.month && time.getFullYear() !== new Date().getFullYear()) more.year = "numeric";
    element.title = element.dateTime;
    element.textContent = time.toLocaleString([], { ...clock, ...more });
  }
}

async function loadPayloads() {
  for (const place of all("[data-load]:empty")) {
    if (place.closest("details:not([open])")) continue;
    place.textContent = "Loading…";
    const reply = await fetch(place.dataset.load);
    if (reply.ok) place.replaceChildren(...parse(await reply.text()).body.childNodes);
    else place.textContent = "The payload cannot be read now.";
  }
}

// Live regions

const shown = new Map();
let shownAddress = location.href;

function swap(region, fresh) {
  for (const old of all("details[id]", region)) {
    const twin = fresh.querySelector(`#${CSS.escape(old.id)}`);
    if (twin) twin.open = old.open;
  }
  for (const old of all("[data-load]:not(:empty)", region)) {
    all("[data-load]", fresh).find((twin) => twin.dataset.load === old.dataset.load)?.replaceWith(old);
  }
  showTimes(fresh);
  // Keyboard users keep their place.
  const controls = "a, button, summary";
  const name = (element) => element.getAttribute("href") ?? element.dataset.post?.concat(element.textContent) ?? element.parentNode.id;
  const focused = all(controls, region).find((element) => element === document.activeElement);
  const key = focused && name(focused);
  region.replaceChildren(...fresh.childNodes);
  if (focused) all(controls, region).find((element) => name(element) === key)?.focus({ preventScroll: true });
}

async function refresh() {
  const address = location.href;
  let reply;
  try {
    reply = await fetch(address);
  } catch {
    reply = null;
  }
  one("#offline").hidden = Boolean(reply) && reply.status < 500;
  if (reply?.redirected) return location.reload();
  if (!reply?.ok) return;
  const page = parse(await reply.text());
  if (address !== location.href) return;
  for (const region of all("[data-live]")) {
    const fresh = page.getElementById(region.id);
    const selection = getSelection();
    const selecting = address === shownAddress && !selection.isCollapsed && region.contains(selection.anchorNode);
    if (!fresh || selecting || shown.get(region.id) === fresh.innerHTML) continue;
    shown.set(region.id, fresh.innerHTML);
    swap(region, fresh);
  }
  shownAddress = address;
  one("#live-actions")?.removeAttribute("disabled");
}

async function stayLive() {
  // A reply that is cut off must not end the loop.
  if (!document.hidden) await refresh().catch(() => (one("#offline").hidden = false));
  setTimeout(stayLive, REFRESH_MS);
}

// Buttons

async function act(button) {
  const { post, confirm: question, done, then } = button.dataset;
  if (question && !confirm(question)) return;
  const answer = await api("POST", post);
  if (then) return leave(then);
  if ("token" in button.dataset) {
    one("#new-token code").textContent = answer.token;
    one("#new-token").hidden = false;
  } else if ("cancel" in button.dataset) {
    // The run's other cycles may go on.
    const ended = answer.status !== "RUNNING" || answer.triggers.some(({ id }) => id === button.dataset.cancel);
    say(ended ? "Cancelled" : "Not cancelled yet. The request stands until the runner answers.");
  } else say(done);
  await refresh();
}

async function replayOrDiscard(button) {
  const { post, verb } = button.dataset;
  const selection = JSON.parse(button.dataset.selection);
  const found = await api("POST", post, { ...selection, dryRun: true });
  if (!found.count) return say(`There is nothing to ${verb.toLowerCase()}.`);
  const flows = [...new Set(found.items.flatMap((item) => item.flows))];
  const question = selection.ids
    ? `${verb} this trigger${flows.length ? ` for ${flows.join(", ")}` : ""}?`
    : `${verb} ${found.count} triggers?\nFilter: flow ${selection.flow}, status ${selection.status}`;
  const warning = selection.fromStart && "Steps that have succeeded are done again, with new idempotency keys.";
  if (("ask" in button.dataset || found.question) && !confirm([question, warning, found.question].filter(Boolean).join("\n"))) return;
  // Only those that were counted, for the flows that were named, and only if they still match.
  const counted = { ids: found.items.map((item) => item.id), flows, once: !selection.ids };
  const answer = await api("POST", post, { ...selection, ...counted, again: Boolean(found.question) });
  const replay = selection.ids && answer.items[0].triggerIds[0];
  if (replay) return leave(`/triggers/${replay}`);
  const passed = answer.passedOver.length ? `. Passed over: ${answer.passedOver.length}` : "";
  say(selection.ids ? `${verb}ed` : `${verb}ed: ${answer.count}${passed}`);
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
    await (button.dataset.verb ? replayOrDiscard : act)(button);
  } finally {
    busy.delete(action);
    button.ariaBusy = null;
  }
}

async function copy(button) {
  // Browsers offer the clipboard only over HTTPS and on localhost.
  if (!navigator.clipboard) {
    getSelection().selectAllChildren(button.previousElementSibling);
    return say("Selected. Copy it with your keyboard.");
  }
  await navigator.clipboard.writeText(button.dataset.copy);
  say("Copied");
}

document.addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  // The first click of a double click may have been answered already, or have changed the button.
  if (event.detail > 1 && (button.dataset.post || button.type === "submit")) return event.preventDefault();
  try {
    if (button.id === "theme") toggleTheme();
    if (button.dataset.copy) await copy(button);
    if (button.dataset.post) await press(button);
  } catch (error) {
    say(error.message);
  }
});

// Forms

async function reporting(form, work) {
  const place = one(".error", form);
  try {
    await work();
    place.hidden = true;
  } catch (error) {
    place.textContent = error.message;
    place.hidden = false;
  }
}

function onSubmit(form, work) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const button = one(".primary", form);
    if (button.disabled) return;
    button.disabled = true;
    await reporting(form, work);
    button.disabled = false;
  });
}

function setUpRun(form) {
  onSubmit(form, async () => {
    const filled = new FormData();
    for (const [name, value] of new FormData(form)) if (value.name ?? value) filled.append(name, value);
    await leave(`/triggers/${(await api("POST", form.action, filled)).triggerId}`);
  });
}

// The list and its buttons follow the boxes, and the buttons rest until they have caught up.
function setUpFilter(form) {
  form.addEventListener("input", () => {
    const filled = [...new FormData(form)].filter(([, value]) => value);
    history.replaceState(null, "", `?${new URLSearchParams(filled)}`);
    one("#live-actions").disabled = true;
    refresh();
  });
}

function setUpSchedule(form) {
  function schedule() {
    const data = new FormData(form);
    const mode = data.get("mode");
    if (mode === "none") return null;
    const keys = { [mode]: data.get(mode), skipHours: data.getAll("skipHours").map(Number), skipDays: data.getAll("skipDays") };
    for (const name of ["timezone", "nextRun", "missed"]) if (data.get(name)) keys[name] = data.get(name);
    return keys;
  }

  let latest = 0;
  async function preview() {
    const asked = ++latest;
    const mode = form.elements.mode.value;
    for (const part of all("[data-mode]", form)) part.hidden = !part.dataset.mode.includes(mode);
    const keys = schedule();
    const found = keys && (await api("POST", "/api/schedules/preview", keys).catch((error) => error));
    if (asked !== latest) return;
    await reporting(form, () => {
      if (!found) return;
      one("#preview").hidden = found instanceof Error;
      if (found instanceof Error) throw found;
      one("#preview strong").textContent = found.description;
      one("#preview p").hidden = mode !== "every" || "nextRun" in keys;
      const day = (instant) => new Date(instant.slice(0, 10)).toLocaleDateString([], { weekday: "short", timeZone: "UTC" });
      const line = (instant) => `${day(instant)} ${instant.slice(0, 10)} ${instant.slice(11, 19)}`;
      one("#preview ol").replaceChildren(...found.next.map((i) => Object.assign(document.createElement("li"), { textContent: line(i) })));
    });
  }

  let previewed = preview();
  form.addEventListener("input", () => (previewed = preview()));
  form.addEventListener("click", ({ target }) => {
    if (!target.dataset.preset) return;
    form.elements.every.value = target.dataset.preset;
    previewed = preview();
  });
  onSubmit(form, async () => {
    const keys = schedule();
    // A preview that came later would wipe a refusal off the form.
    await previewed;
    const saved = await send(keys ? "PUT" : "DELETE", form.action, keys ?? undefined, { "If-Match": form.dataset.tag });
    form.dataset.tag = saved.tag;
    say("Saved");
    await refresh();
  });
}

document.addEventListener("toggle", loadPayloads, true);
document.addEventListener("DOMContentLoaded", () => {
  for (const region of all("[data-live]")) shown.set(region.id, region.innerHTML);
  showTimes(document);
  loadPayloads();
  if (one("#run")) setUpRun(one("#run"));
  if (one("#filter")) setUpFilter(one("#filter"));
  if (one("#schedule")) setUpSchedule(one("#schedule"));
  if (shown.size) setTimeout(stayLive, REFRESH_MS / 3);
});
