// The filter of the lists. It builds on console.js.
"use strict";

{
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
