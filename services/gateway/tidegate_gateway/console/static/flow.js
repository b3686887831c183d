// Runs a flow and edits its schedule, on the flow's page.
"use strict";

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
    // Disabling the button would take the focus from it.
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    await reporting(form, work);
    button.ariaBusy = null;
  });
}

function setUpRun(form) {
  onSubmit(form, async () => {
    const filled = new FormData();
    for (const [name, value] of new FormData(form)) if (value.name ?? value) filled.append(name, value);
    await leave(`/triggers/${(await api("POST", form.action, filled)).triggerId}`);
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

  const { every, nextRun, maxCycles } = form.elements;
  // A new interval would count from the moment of saving, so it is saved with the first time shown.
  let firstShown = null;
  let latest = 0;
  async function preview() {
    const asked = ++latest;
    const mode = form.elements.mode.value;
    for (const part of all("[data-mode]", form)) part.hidden = !part.dataset.mode.includes(mode);
    const keys = schedule();
    const found = keys && (await api("POST", `/api/schedules/preview?flow=${form.dataset.flow}`, keys).catch((error) => error));
    if (asked !== latest) return;
    const isNew = keys?.every && !keys.nextRun && keys.every !== form.dataset.rhythm;
    firstShown = isNew ? found.next?.[0] : null;
    await reporting(form, () => {
      if (!found) return;
      one("#preview").hidden = found instanceof Error;
      if (found instanceof Error) throw found;
      one("#preview strong").textContent = found.description;
      one("#preview p").hidden = !isNew;
      const day = (instant) => new Date(instant.slice(0, 10)).toLocaleDateString([], { weekday: "short", timeZone: "UTC" });
      const line = (instant) => `${day(instant)} ${instant.slice(0, 10)} ${instant.slice(11, 19)}`;
      one("#preview ol").replaceChildren(...found.next.map((i) => Object.assign(document.createElement("li"), { textContent: line(i) })));
    });
  }

  let previewed = preview();
  // That first run belongs to the interval that it was saved with.
  let pinned = null;
  function changed(field) {
    if (["mode", "every"].includes(field.name) && nextRun.value === pinned) nextRun.value = "";
    previewed = preview();
  }

  form.addEventListener("input", ({ target }) => target === maxCycles || changed(target));
  form.addEventListener("click", ({ target }) => {
    if (!target.dataset.preset) return;
    every.value = target.dataset.preset;
    changed(every);
  });
  onSubmit(form, async () => {
    // A preview that came later would wipe a refusal off the form.
    await previewed;
    const [keys, first] = [schedule(), firstShown];
    if (keys && first) keys.nextRun = first;
    const cycles = keys && maxCycles?.value !== maxCycles?.defaultValue ? maxCycles.value : "";
    const saved = await send(keys ? "PUT" : "DELETE", form.action + (cycles && `?maxCycles=${cycles}`), keys ?? undefined, { "If-Match": form.dataset.tag });
    form.dataset.tag = saved.tag;
    form.dataset.rhythm = keys?.nextRun ? "" : (keys?.every ?? "");
    if (cycles) maxCycles.defaultValue = cycles;
    if (first) nextRun.value = pinned = first;
    previewed = preview();
    say("Saved");
    await refresh();
  });
}

document.addEventListener("DOMContentLoaded", () => {
  if (one("#run")) setUpRun(one("#run"));
  if (one("#schedule")) setUpSchedule(one("#schedule"));
});
