// Keeps a page's live regions up to date. It changes only the nodes that differ, so that a
// selection, a scroll position and the focus stay where they are.
"use strict";

const REFRESH_MS = 1500;
const GIVE_UP_MS = 30000;
// The visitor or this script sets these, and the gateway knows nothing of them.
const OWN_ATTRIBUTES = ["open", "aria-busy", "tabindex"];

async function loadPayloads() {
  for (const place of all("[data-load]:empty")) {
    if (place.closest("details:not([open])")) continue;
    place.textContent = "Loading…";
    const reply = await fetch(place.dataset.load).catch(() => null);
    if (reply?.ok) place.replaceChildren(...parse(await reply.text()).body.childNodes);
    else place.textContent = "The payload cannot be read now.";
  }
}

// Nodes of one identity are paired in order. A button never turns into another one.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.data.trim() ? node.nodeName : "space";
  const { post, selection, load } = node.dataset;
  const mark = node.matches("tr, li") ? one("a[href], time", node) : null;
  const row = mark?.getAttribute("href") ?? mark?.dateTime;
  return [node.nodeName, node.id, post, selection, load, row].join(" ");
}

function isInUse(node) {
  return node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
}

function morphChildren(old, fresh) {
  const unused = new Map();
  for (const node of [...old.childNodes].reverse()) {
    const name = identity(node);
    if (!unused.has(name)) unused.set(name, []);
    unused.get(name).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [unused.get(identity(node))?.pop(), node]);
  for (const nodes of unused.values()) for (const node of nodes) node.remove();
  let place = old.firstChild;
  for (const [twin, node] of pairs) {
    // Moving a node resets it, so the nodes in its way go instead, and are put back in their turn.
    const goesAround = twin?.nodeType === Node.ELEMENT_NODE && twin.parentNode;
    while (goesAround && place !== twin && (place.nodeType === Node.TEXT_NODE || isInUse(twin))) {
      place = place.nextSibling;
      place.previousSibling.remove();
    }
    if (twin && twin === place) place = place.nextSibling;
    else old.insertBefore(twin ?? node, place);
    if (twin) morph(twin, node);
  }
}

function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.data = fresh.data);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (OWN_ATTRIBUTES.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (!old.dataset.load) morphChildren(old, fresh);
}

function update(region, fresh) {
  const around = [];
  for (let node = document.activeElement; region.contains(node); node = node.parentNode) around.push(node);
  morphChildren(region, fresh);
  // If the focused button is gone, the keyboard goes on from where it was.
  const nearest = around.find((node) => node.isConnected);
  if (!nearest || nearest === document.activeElement) return;
  if (nearest !== around[0]) nearest.tabIndex = -1;
  nearest.focus({ preventScroll: true });
}

let shownAddress = location.href;
let lastAsked = 0;
let lastShown = 0;

async function refresh() {
  const [address, number] = [location.href, ++lastAsked];
  const reply = await fetch(address, { signal: AbortSignal.timeout(GIVE_UP_MS) }).catch(() => null);
  const html = await reply?.text().catch(() => null);
  one("#offline").textContent = html ? "Not up to date" : "No connection";
  one("#offline").hidden = Boolean(html) && reply.status < 500;
  // The session has ended, or what the page shows is gone. The gateway's own page says which.
  const isGone = address === shownAddress && [403, 404, 410].includes(reply?.status);
  if (reply?.redirected || isGone) return location.reload();
  if (!html || !reply.ok || address !== location.href || number < lastShown) return;
  const page = parse(html);
  for (const region of all("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (fresh) update(region, fresh);
  }
  [shownAddress, lastShown] = [address, number];
  loadPayloads();
}

async function stayLive() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(stayLive, REFRESH_MS);
  }
}

// The list follows the boxes.
function setUpFilter(form) {
  let typing;
  form.addEventListener("input", () => {
    const filled = [...new FormData(form)].filter(([, value]) => value);
    history.replaceState(null, "", `?${new URLSearchParams(filled)}`);
    clearTimeout(typing);
    typing = setTimeout(refresh, 120);
  });
}

document.addEventListener("toggle", loadPayloads, true);
document.addEventListener("DOMContentLoaded", () => {
  loadPayloads();
  all("[data-follow]").forEach(setUpFilter);
  if (one("[data-live]")) setTimeout(stayLive, REFRESH_MS / 3);
});
