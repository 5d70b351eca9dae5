// In a .picker, a button with aria-controls shows that panel, and hides the picker's other panels.
function pick(button) {
  const picker = button.closest(".picker"), id = button.getAttribute("aria-controls");
  for (const one of picker.querySelectorAll("[aria-controls]")) {
    one.setAttribute("aria-expanded", one.getAttribute("aria-controls") === id);
  }
  for (const panel of picker.querySelectorAll(".panel")) panel.hidden = panel.id !== id;
  picker.querySelector(".panels").scrollTop = 0;
  picker.dispatchEvent(new Event("picked", { bubbles: true }));
}

// On a narrow screen, the panels are a sheet that a pick opens over the foot of the window.
function closeSheets() {
  for (const picker of document.querySelectorAll(".picker.open")) picker.classList.remove("open");
}

addEventListener("click", ({ target }) => {
  const button = target.closest("[aria-controls]") ?? target.closest(".pickable")?.querySelector("[aria-controls]");
  if (target.closest(".close, a")) closeSheets();
  if (!button) return;
  const isInPanel = button.closest(".panel");
  pick(button);
  button.closest(".picker").classList.add("open");
  if (isInPanel) button.closest(".panels").focus({ preventScroll: true }); // the button is now hidden
});
addEventListener("keydown", ({ key }) => key === "Escape" && closeSheets());
addEventListener("DOMContentLoaded", () => document.querySelectorAll("[data-first]").forEach(pick));
