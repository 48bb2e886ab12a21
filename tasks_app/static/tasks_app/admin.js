"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Pages that refresh themselves

function isBusy(page) {
  return document.hidden || page.querySelector("input:focus, :active, form[aria-busy]") || !getSelection().isCollapsed;
}

function replaceKeepingPlace(page, fresh) {
  const folds = all("details[id]", page).map(({ id, open }) => ({ id, open }));
  const scrolled = all("pre[id]", page)
    .filter((box) => box.scrollHeight - box.scrollTop > box.clientHeight + 20)
    .map(({ id, scrollTop }) => ({ id, scrollTop }));
  const sideways = all(".scroll", page).map((box) => box.scrollLeft);
  const focused = all("a, button, summary", page).indexOf(document.activeElement);
  const focusedText = document.activeElement.textContent;
  page.replaceWith(fresh);
  for (const { id, open } of folds) document.getElementById(id)?.toggleAttribute("open", open);
  followOutput();
  makeScrollable(fresh);
  for (const { id, scrollTop } of scrolled) document.getElementById(id)?.scrollTo(0, scrollTop);
  all(".scroll", fresh).forEach((box, index) => box.scrollTo(sideways[index] ?? 0, 0));
  const successor = all("a, button, summary", fresh)[focused];
  if (successor?.textContent === focusedText) successor.focus({ preventScroll: true });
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
  // With its token in a header, it is no submission that has to be kept from repeating.
  const headers = { "X-CSRFToken": body.get("csrfmiddlewaretoken") };
  body.delete("csrfmiddlewaretoken");
  const asked = (section.asked = Symbol());
  const response = await fetch(section.dataset.preview, { method: "POST", body, headers }).catch(() => null);
  let html = "The preview is not available.";
  if (response?.redirected) html = "Your session has ended. Log in again in another tab, and go on here.";
  else if (response?.ok) html = await response.text();
  if (section.asked === asked) section.querySelector(".preview").innerHTML = html;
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

showChosenKinds();
followOutput();
for (const tab of all(".tabs [aria-current]")) tab.parentElement.scrollLeft = tab.offsetLeft - 80;
makeScrollable(document);
keepFresh();
