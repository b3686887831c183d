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

async function api(method, url, body) {
  const headers = { "X-CSRF-Token": one("meta[name=csrf]").content };
  const sent = body === undefined || body instanceof FormData ? body : JSON.stringify(body);
  const reply = await fetch(url, { method, headers, body: sent });
  const answer = reply.status === 204 ? null : await reply.json();
  if (!reply.ok) throw new Error(answer.detail);
  return answer;
}

function showTimes(within) {
  const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  for (const element of all("time", within)) {
    const more = element.dataset.style ? { fractionalSecondDigits: 3 } : { month: "short", day: "numeric" };
    element.title = element.dateTime;
    element.textContent = new Date(element.dateTime).toLocaleString([], { ...clock, ...more });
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
  const name = (element) => element.getAttribute("href") ?? element.dataset.post ?? element.parentNode.id;
  const focused = all(controls, region).find((element) => element === document.activeElement);
  const key = focused && name(focused);
  region.replaceChildren(...fresh.childNodes);
  if (focused) all(controls, region).find((element) => name(element) === key)?.focus({ preventScroll: true });
}

async function refresh() {
  let reply;
  try {
    reply = await fetch(location.href);
  } catch {
    reply = null;
  }
  one("#offline").hidden = Boolean(reply) && reply.status < 500;
  if (reply?.redirected) return location.reload();
  if (!reply?.ok) return;
  const page = parse(await reply.text());
  for (const region of all("[data-live]")) {
    const fresh = page.getElementById(region.id);
    const selection = getSelection();
    const selecting = !selection.isCollapsed && region.contains(selection.anchorNode);
    if (!fresh || selecting || shown.get(region.id) === fresh.innerHTML) continue;
    shown.set(region.id, fresh.innerHTML);
    swap(region, fresh);
  }
}

async function stayLive() {
  // A reply that is cut off must not end the loop.
  if (!document.hidden) await refresh().catch(() => (one("#offline").hidden = false));
  setTimeout(stayLive, REFRESH_MS);
}

// Buttons

async function act(button) {
  const { post, confirm: question, count, done, then } = button.dataset;
  const body = button.dataset.body && JSON.parse(button.dataset.body);
  if (count) {
    const found = await api("POST", post, { ...body, dryRun: true });
    if (!found.count) return say(`There is nothing to ${count.toLowerCase()}.`);
    if (!confirm(`${count} ${found.count} triggers?`)) return;
    // Only those that were counted, and only if they still match.
    Object.assign(body, { ids: found.items.map((item) => item.id), once: true });
  } else if (question && !confirm(question)) return;
  const answer = await api("POST", post, body);
  const replay = !count && body?.ids && answer.items[0].triggerIds[0];
  if (then || replay) return location.assign(then ?? `/triggers/${replay}`);
  if ("token" in button.dataset) {
    one("#new-token code").textContent = answer.token;
    one("#new-token").hidden = false;
  } else say(count ? `${done}: ${answer.count}` : done);
  await refresh();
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

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  try {
    if (button.id === "theme") toggleTheme();
    if (button.dataset.copy) await copy(button);
    if (button.dataset.post && !button.ariaBusy) {
      button.ariaBusy = "true";
      await act(button).finally(() => (button.ariaBusy = null));
    }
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
    button.disabled = true;
    await reporting(form, work);
    button.disabled = false;
  });
}

function setUpRun(form) {
  onSubmit(form, async () => {
    const filled = new FormData();
    for (const [name, value] of new FormData(form)) if (value.name ?? value) filled.append(name, value);
    location.assign(`/triggers/${(await api("POST", form.action, filled)).triggerId}`);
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
    await reporting(form, async () => {
      const keys = schedule();
      const found = keys && (await api("POST", "/api/schedules/preview", keys).catch((error) => error));
      if (!found || asked !== latest) return;
      one("#preview").hidden = found instanceof Error;
      if (found instanceof Error) throw found;
      one("#preview strong").textContent = found.description;
      one("#preview p").hidden = mode !== "every" || "nextRun" in keys;
      const day = (instant) => new Date(instant.slice(0, 10)).toLocaleDateString([], { weekday: "short", timeZone: "UTC" });
      const line = (instant) => `${day(instant)} ${instant.slice(0, 10)} ${instant.slice(11, 19)}`;
      one("#preview ol").replaceChildren(...found.next.map((i) => Object.assign(document.createElement("li"), { textContent: line(i) })));
    });
  }

  form.addEventListener("input", preview);
  form.addEventListener("click", ({ target }) => {
    if (!target.dataset.preset) return;
    form.elements.every.value = target.dataset.preset;
    preview();
  });
  onSubmit(form, async () => {
    const keys = schedule();
    await api(keys ? "PUT" : "DELETE", form.action, keys ?? undefined);
    say("Saved");
    await refresh();
  });
  preview();
}

document.addEventListener("toggle", loadPayloads, true);
document.addEventListener("DOMContentLoaded", () => {
  for (const region of all("[data-live]")) shown.set(region.id, region.innerHTML);
  showTimes(document);
  loadPayloads();
  if (one("#run")) setUpRun(one("#run"));
  if (one("#schedule")) setUpSchedule(one("#schedule"));
  if (shown.size) setTimeout(stayLive, REFRESH_MS / 3);
});
