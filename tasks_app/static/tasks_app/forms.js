// What keeps a form honest across a double click, the Back button, a lost session and a lost network.

const PATIENCE_MS = 20_000;
const TOKEN = "csrfmiddlewaretoken";
const TYPED_TEXT = "textarea, input:not([type=hidden], [type=checkbox], [type=submit])";
const OBSTACLES = {
  session: "Your session has ended. Log in again in another tab, and then go on here.",
  server: "The server cannot be reached. Try again when it is back.",
};

// Returns an `obstacle` in words, or else perhaps a `token`. Each login outdates the tokens of open pages.
async function checkSession() {
  const response = await fetch(location.href, {
    method: "HEAD",
    headers: { "Belfry-Session-Check": "1" },
    cache: "no-store",
    redirect: "manual",
    signal: AbortSignal.timeout(PATIENCE_MS),
  }).catch(() => null);
  if (!response || response.status >= 500) return { obstacle: OBSTACLES.server };
  if (response.type === "opaqueredirect") return { obstacle: OBSTACLES.session };
  return { token: response.headers.get("Belfry-Token") };
}
globalThis.belfry = { checkSession }; // For the previews of admin.js.

function showObstacle(form, obstacle) {
  const notice = Object.assign(document.createElement("p"), { id: "not-sent", className: "errornote", role: "alert" });
  notice.append(`Nothing was sent, and what you typed is still here. ${obstacle} `);
  if (obstacle === OBSTACLES.session) {
    const href = document.querySelector("#site-name a")?.href ?? location.href;
    notice.append(Object.assign(document.createElement("a"), { href, target: "_blank", textContent: "Log in" }));
  }
  form.after(notice);
  notice.scrollIntoView({ block: "nearest" });
}

// The network may still fail after the check. If a form goes to its page's own address, Chromium then puts its
// error page in the place of that page, and Back would not find the draft. So the two get different addresses.
function keepInHistory(form) {
  if (!form.matches("[data-draft], #content-main > form")) return;
  const address = location.pathname + location.search;
  if (!form.getAttribute("action")) form.setAttribute("action", address);
  history.replaceState(history.state, "", `${address}#sent`);
}

let checkedForm = null;

// A login page or the browser's error page would take the place of what was typed. Returns whether it was sent.
async function sendIfPossible(form, submitter) {
  document.getElementById("not-sent")?.remove();
  const { obstacle, token } = await checkSession();
  if (obstacle) showObstacle(form, obstacle);
  if (obstacle || (submitter && submitter.form !== form)) return false;
  // The server knows a repeat by the token that the page came with.
  const renewToken = ({ formData }) => {
    formData.set("page_token", formData.get(TOKEN));
    formData.set(TOKEN, token);
  };
  if (token) form.addEventListener("formdata", renewToken);
  keepInHistory(form);
  checkedForm = form;
  form.requestSubmit(submitter);
  checkedForm = null;
  form.removeEventListener("formdata", renewToken);
  return true;
}

// The server acts once in any case. Holding a second click back keeps the first answer on the screen.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form === checkedForm || form.getAttribute("method")?.toLowerCase() !== "post" || event.defaultPrevented) return;
  if (form.ariaBusy) return event.preventDefault();
  form.ariaBusy = "true";
  let isSent = true;
  if (form.querySelector(TYPED_TEXT)) {
    event.preventDefault();
    isSent = await sendIfPossible(form, event.submitter);
  }
  setTimeout(() => (form.ariaBusy = null), isSent ? PATIENCE_MS : 0);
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
