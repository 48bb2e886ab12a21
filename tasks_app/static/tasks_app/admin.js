"use strict";

const LONGEST_UNBROKEN = 30;

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Pages that refresh themselves

const IN_USE = ":is(input, textarea, select):focus, :active, form[aria-busy]";
const LAST_SENT = "belfry.last-sent";
const edited = new WeakSet();
document.addEventListener("input", ({ target }) => edited.add(target));

function isBusy(page) {
  return document.hidden || page.querySelector(IN_USE) || !getSelection().isCollapsed;
}

// Rows come and go, so a control is known by its name and by what its form acts on, and not by its position.
function controlsByPurpose(page) {
  const purpose = ({ form, name, type, defaultValue }) => {
    const subject = form ? all("[type=hidden]:not([name=csrfmiddlewaretoken])", form).map(({ value }) => value) : [];
    const choice = ["checkbox", "radio"].includes(type) ? defaultValue : null;
    return JSON.stringify([form?.getAttribute("action"), subject, name, choice]);
  };
  return new Map(all("input:not([type=hidden]), textarea, select", page).map((each) => [purpose(each), each]));
}

function keepEdits(page, fresh) {
  const successors = controlsByPurpose(fresh);
  for (const [purpose, control] of controlsByPurpose(page)) {
    if (edited.has(control)) successors.get(purpose)?.replaceWith(control);
  }
}

// A switch that is refused leads back to a fresh page. With "Except these jobs" empty there, a second click
// would suspend them all.
function rememberForRefusal({ target: form }) {
  if (!form.matches("#page form[method=post]:not([data-draft])")) return;
  const typed = [...controlsByPurpose(form)].filter(([, control]) => control.type === "text");
  sessionStorage.setItem(LAST_SENT, JSON.stringify(typed.map(([purpose, { value }]) => [purpose, value])));
}

function restoreAfterRefusal() {
  const typed = JSON.parse(sessionStorage.getItem(LAST_SENT)) ?? [];
  sessionStorage.removeItem(LAST_SENT);
  if (!document.querySelector(".messagelist .warning")) return;
  const controls = controlsByPurpose(document);
  for (const [purpose, value] of typed) {
    if (controls.has(purpose)) edited.add(Object.assign(controls.get(purpose), { value }));
  }
}

function replaceKeepingPlace(page, fresh) {
  const folds = all("details[id]", page).map(({ id, open }) => ({ id, open }));
  const scrolled = all("pre[id]", page)
    .filter((box) => box.scrollHeight - box.scrollTop > box.clientHeight + 20)
    .map(({ id, scrollTop }) => ({ id, scrollTop }));
  const sideways = all(".scroll", page).map((box) => box.scrollLeft);
  const focused = all("a, button, summary", page).indexOf(document.activeElement);
  const focusedText = document.activeElement.textContent;
  keepEdits(page, fresh);
  page.replaceWith(fresh);
  breakLongCells(fresh);
  for (const { id, open } of folds) document.getElementById(id)?.toggleAttribute("open", open);
  followOutput();
  makeScrollable(fresh);
  for (const { id, scrollTop } of scrolled) document.getElementById(id)?.scrollTo(0, scrollTop);
  all(".scroll", fresh).forEach((box, index) => box.scrollTo(sideways[index] ?? 0, 0));
  const successor = all("a, button, summary", fresh)[focused];
  if (successor?.textContent === focusedText) successor.focus({ preventScroll: true });
}

// A long name would widen its column until others leave the screen. If every cell could break anywhere,
// a narrow table would break short words too.
function breakLongCells(root) {
  const tooWide = all("table", root).filter(({ parentElement: box }) => box.scrollWidth > box.clientWidth);
  for (const cell of tooWide.flatMap((table) => all("tbody :is(td, th)", table))) {
    cell.classList.toggle("long", cell.textContent.trim().replace(/\s+/g, " ").length > LONGEST_UNBROKEN);
  }
}

// The keyboard can scroll only what it can reach.
function makeScrollable(root) {
  for (const box of all("pre, .scroll, .results", root)) {
    if (box.scrollHeight > box.clientHeight || box.scrollWidth > box.clientWidth) box.tabIndex = 0;
  }
}

function followOutput() {
  for (const box of all("pre.output")) box.scrollTop = box.scrollHeight;
}

async function fetchPage() {
  const response = await fetch(location.href);
  if ([403, 404].includes(response.status)) return { cause: "gone" };
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("page");
  if (fresh) return { fresh };
  return { cause: response.ok && response.redirected ? "session" : "server" };
}

async function keepFresh() {
  for (let page; (page = document.querySelector("#page[data-refresh]")); ) {
    await new Promise((resolve) => setTimeout(resolve, page.dataset.refresh * 1000));
    if (isBusy(page)) continue;
    const { fresh, cause } = await fetchPage().catch(() => ({ cause: "server" }));
    for (const notice of all("#stale [data-cause]")) notice.hidden = notice.dataset.cause !== cause;
    if (fresh && !isBusy(page)) replaceKeepingPlace(page, fresh);
  }
}

// The job form

function showChosenKinds() {
  for (const field of all("[data-shown-for]")) {
    const { elements } = field.closest("form");
    const conditions = Object.entries(JSON.parse(field.dataset.shownFor));
    field.hidden = !conditions.every(([chooser, choices]) => choices.includes(elements[chooser].value));
  }
}

async function preview(section, extra = {}) {
  const body = new FormData(section.closest("form"));
  for (const [name, value] of Object.entries(extra)) body.set(name, value);
  const asked = (section.asked = Symbol());
  const html = await fetchPreview(section.dataset.preview, body).catch(() => null);
  if (section.asked === asked) section.querySelector(".preview").innerHTML = html ?? "The preview is not available.";
}

async function fetchPreview(url, body) {
  const { obstacle, token } = await belfry.checkSession();
  if (obstacle) return obstacle;
  // With its token in a header, it is no submission that has to be kept from repeating.
  body.delete("csrfmiddlewaretoken");
  const response = await fetch(url, { method: "POST", body, headers: { "X-CSRFToken": token } });
  return response.ok && !response.redirected ? response.text() : null;
}

// A backfill's slots and an agent's matches from before an edit say nothing about the form as it is now.
function withdrawPreview({ target }) {
  target.form?.querySelector("#plan")?.remove();
  const section = target.closest(".step")?.querySelector("[data-preview]");
  if (!section) return;
  section.asked = null;
  section.querySelector(".preview").replaceChildren();
}

function addStep(button) {
  const key = `new${crypto.getRandomValues(new Uint32Array(1))[0]}`;
  const steps = document.getElementById("steps");
  const options = document.getElementById("blank-options").innerHTML;
  const html = button.nextElementSibling.innerHTML.replace("<!--options-->", () => options);
  steps.insertAdjacentHTML("beforeend", html.replaceAll("__key__", key));
  showChosenKinds();
  steps.lastElementChild.querySelector(".field :is(input, textarea, select)")?.focus();
}

function moveStep(button) {
  const step = button.closest(".step");
  if (button.dataset.move === "up") step.previousElementSibling?.before(step);
  else step.nextElementSibling?.after(step);
  button.focus();
}

// Django refuses a form with more than 1,000 fields, so those of the steps travel as one.
function packSteps({ formData }) {
  const packed = new URLSearchParams();
  for (const [name, value] of formData) {
    if (/^(steps$|step-|options-)/.test(name)) packed.append(name, value);
  }
  for (const name of new Set(packed.keys())) formData.delete(name);
  formData.set("packed", packed);
}

const clicks = {
  "[data-add]": addStep,
  "[data-move]": moveStep,
  "[data-remove]": (button) => button.closest(".step").remove(),
  "[data-matches]": (button) => preview(button.closest("[data-preview]"), { key: button.dataset.matches }),
};

document.addEventListener("click", ({ target }) => {
  for (const [selector, act] of Object.entries(clicks)) if (target.matches(selector)) act(target);
});
document.addEventListener("change", showChosenKinds);
document.addEventListener("input", withdrawPreview);

const schedule = document.getElementById("schedule");
if (schedule) {
  schedule.closest("form").addEventListener("formdata", packSteps);
  let pause;
  schedule.addEventListener("input", () => {
    clearTimeout(pause);
    pause = setTimeout(preview, 200, schedule);
  });
  preview(schedule);
}

document.addEventListener("submit", rememberForRefusal);
restoreAfterRefusal();
showChosenKinds();
followOutput();
for (const tab of all(".tabs [aria-current]")) tab.parentElement.scrollLeft = tab.offsetLeft - 80;
breakLongCells(document);
makeScrollable(document);
keepFresh();
