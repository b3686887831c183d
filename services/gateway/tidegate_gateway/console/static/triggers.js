// The filter of the lists, and the buttons that act on all that it matches. It builds on console.js.
"use strict";

{
  const DONE = { retry: "Retried", replay: "Replayed", discard: "Discarded", erase: "Erased" };
  const ERASING = "Body, headers, labels, output, errors and result go for good, also those of replays, originals and alarms. What waits is discarded.";
  const AFRESH = "Steps that have succeeded are done again, with new idempotency keys.";

  function question(verb, { fromStart, ids, ...filter }, found) {
    const count = `${found.count.toLocaleString("en")} trigger${found.count === 1 ? "" : "s"}`;
    const parts = Object.entries(filter).map(([name, value]) => `${name} ${[value].flat().join(" and ")}`);
    const lines = [
      `${verb[0].toUpperCase()}${verb.slice(1)} ${count}?`,
      !ids && `Filter: ${parts.join(", ")}`,
      found.passedOver.length && `Further matches that it does not apply to: ${found.passedOver.length}`,
      fromStart && AFRESH,
      verb === "erase" && ERASING,
      found.question,
    ];
    return lines.filter(Boolean).join("\n");
  }

  async function forAll(verb, selection) {
    const route = `/api/triggers/${verb}`;
    const found = await api("POST", route, { ...selection, dryRun: true });
    const why = found.passedOver.length ? ` The first match is passed over: ${found.passedOver[0].reason}.` : "";
    if (!found.count) return say(`There is nothing to ${verb}.${why}`);
    if (!confirm(question(verb, selection, found))) return;
    // Only those that were counted are taken. An erasure has counted relatives that do not match.
    const ids = found.items.map((item) => item.id);
    const flows = [...new Set(found.items.flatMap((item) => item.flows))];
    const counted = verb === "erase" ? { ids } : { ...selection, ids, flows, once: true, again: Boolean(found.question) };
    const answer = await api("POST", route, counted);
    const passed = answer.passedOver.length ? `. Passed over: ${answer.passedOver.length}` : "";
    const report = `${DONE[verb]}: ${answer.count}${passed}`;
    // Neither a payload nor the hits of a text search are live, and they must not outlast this.
    if (selection.ids || selection.q) {
      sessionStorage.report = report;
      return leave(location.href);
    }
    say(report);
    await refresh();
  }

  let acting = false;
  document.addEventListener("click", async ({ target, detail }) => {
    const button = target.closest("[data-for-all]");
    if (!button || acting || detail > 1) return;
    acting = true;
    button.ariaBusy = "true";
    await forAll(button.dataset.forAll, JSON.parse(button.dataset.matching)).catch((error) => say(error.message));
    acting = false;
    button.ariaBusy = null;
  });

  function setUpFinder(form) {
    const buttons = document.getElementById("for-all");
    const filled = () => String(new URLSearchParams([...new FormData(form)].filter(([, value]) => value)));
    const shown = filled();
    // The buttons act on the list that is shown, so they rest while the boxes say something else.
    const follow = () => buttons?.toggleAttribute("disabled", filled() !== shown);
    form.addEventListener("input", follow);
    form.addEventListener("change", ({ target }) => target.matches("select") && form.requestSubmit());
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      location.assign([location.pathname, filled()].filter(Boolean).join("?"));
    });
    // Going back brings the page with its boxes as they were left.
    addEventListener("pageshow", ({ persisted }) => persisted && (form.reset(), follow()));
  }

  document.addEventListener("DOMContentLoaded", () => {
    const form = document.getElementById("finder");
    if (form) setUpFinder(form);
    if (sessionStorage.report) say(sessionStorage.report);
    delete sessionStorage.report;
  });
}
