// Every page works without this. It adds refreshing, confirmations, "select all", and / for the search box.
"use strict";

const live = document.getElementById("live");
const stale = document.getElementById("stale");
const seconds = Number(document.body.dataset.refreshSeconds);
const controls = () => [...live.querySelectorAll("a, button, input")];
const identity = (control) => control.id || control.getAttribute("aria-label") || control.href || control.textContent;
let shown = live.innerHTML;
let isPointerDown = false;

function isInUse() {
  const selection = getSelection();
  return isPointerDown || (!selection.isCollapsed && selection.containsNode(live, true));
}

function show(fresh) {
  const ticked = [...live.querySelectorAll("input[name=id]:checked")].map((box) => box.id);
  const focused = live.contains(document.activeElement) ? identity(document.activeElement) : null;
  const alike = () => controls().filter((control) => identity(control) === focused);
  const position = alike().indexOf(document.activeElement);
  shown = fresh.innerHTML;
  live.replaceChildren(...fresh.childNodes);
  for (const box of live.querySelectorAll("input[name=id]")) box.checked = ticked.includes(box.id);
  alike()[position]?.focus({ preventScroll: true });
  showWhetherAllAreTicked();
}

function showWhetherAllAreTicked() {
  const every = document.getElementById("every");
  if (every) every.checked = !live.querySelector("input[name=id]:not(:checked)");
}

async function refresh() {
  if (document.hidden) return;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(30_000) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
    stale.hidden = response.ok || response.status === 404;
    stale.textContent = `This page is out of date: ${response.status === 401 ? "log in again" : "the store cannot be read"}.`;
    if (stale.hidden && fresh.innerHTML !== shown && !isInUse()) show(fresh);
  } catch {
    stale.hidden = false;
    stale.textContent = "This page is out of date: the console does not answer.";
  }
}

function keepRefreshing() {
  setTimeout(() => refresh().then(keepRefreshing), seconds * 1000);
}

if (seconds) {
  keepRefreshing();
  document.addEventListener("visibilitychange", refresh);
}
for (const type of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => (isPointerDown = type === "pointerdown"));
}
addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
addEventListener("change", ({ target }) => {
  if (target.id === "every") for (const box of live.querySelectorAll("input[name=id]")) box.checked = target.checked;
  showWhetherAllAreTicked();
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input:not([type=checkbox]), select")) {
    event.preventDefault();
    document.getElementById("find").focus();
  }
});
