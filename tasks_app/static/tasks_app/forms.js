// What keeps a form honest across a double click and the Back button.

const PATIENCE_MS = 20_000;
const TOKEN = "csrfmiddlewaretoken";

// The server acts once in any case. Holding a second click back keeps the first answer on the screen.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method")?.toLowerCase() !== "post" || event.defaultPrevented) return;
  if (form.ariaBusy) return event.preventDefault();
  form.ariaBusy = "true";
  setTimeout(() => (form.ariaBusy = null), PATIENCE_MS);
});

// A page that the browser kept in memory has a token that is spent, and shows a state that is past.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const form of document.forms) form.ariaBusy = null;
  if (!document.querySelector("form[data-draft]") && document.querySelector(".belfry #page, #changelist")) {
    location.reload();
  }
});

// After Back, a browser puts ticks and text into a fresh page by position, where other rows now stand.
for (const form of document.querySelectorAll("#changelist-form, .belfry #page form")) form.autocomplete = "off";

// So a form with a draft comes back as a whole: its steps, its text, and the version that it began from.
const draftForm = document.querySelector("form[data-draft]");
const controls = () => [...draftForm.querySelectorAll("input, textarea, select")];

function saveDraft() {
  const values = controls().map(({ value, checked }) => ({ value, checked }));
  history.replaceState({ html: draftForm.innerHTML, values }, "");
}

function restoreDraft({ html, values }) {
  const token = draftForm.elements[TOKEN].value;
  draftForm.innerHTML = html;
  controls().forEach((control, index) => Object.assign(control, values[index]));
  draftForm.elements[TOKEN].value = token;
}

if (draftForm) {
  const isReturn = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
  if (isReturn && history.state?.values) restoreDraft(history.state);
  for (const event of ["change", "click", "beforeunload"]) addEventListener(event, saveDraft);
}
