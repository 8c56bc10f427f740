// Picks the page for the URL and keeps it fresh, or says plainly that it is not.

import { Refused, SignedOut, token } from "./api.js";
import { h } from "./dom.js";
import { incidentPage } from "./pages/incident.js";
import { jobPage } from "./pages/job.js";
import { overviewPage } from "./pages/overview.js";
import { badge, clock } from "./words.js";

const REFRESH_MS = 400;
const [main, banner, live, signOut] = ["page", "banner", "live", "sign-out"].map((id) => document.getElementById(id));

function pageForUrl() {
  const [, , job, , incident] = location.pathname.split("/");
  return incident ? incidentPage(job, Number(incident)) : job ? jobPage(job) : overviewPage();
}

function showConnection(state, text = "") {
  if (live.dataset.state !== state) live.replaceChildren(state ? badge(state) : "");
  if (banner.textContent !== text) banner.textContent = text;
  live.dataset.state = state;
  banner.hidden = !text;
  main.classList.toggle("stale", state === "offline");
  signOut.hidden = !state;
}

function askForToken() {
  const field = h("input", { type: "password", id: "token", required: "", autocomplete: "current-password" });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(field.value.trim());
    follow();
  };
  const refused = token.get() && h("p", { class: "notice bad", role: "alert" }, "That token was refused.");
  const where = "The coordinator keeps it in its state folder: token to operate, viewer-token only to look.";
  const controls = [h("label", { for: "token" }, "Token"), field, h("button", { class: "primary" }, "Sign in")];
  main.replaceChildren(h("form", { class: "card sign-in", onsubmit }, h("h1", {}, "Sign in"), refused, controls, h("p", { class: "muted" }, where)));
  token.forget();
  showConnection("");
  field.focus();
}

async function follow() {
  const page = pageForUrl();
  let heardAt = null;
  for (;;) {
    try {
      await page.refresh();
      if (!heardAt) main.replaceChildren(...page.parts);
      heardAt = new Date();
      showConnection("live");
    } catch (error) {
      if (error instanceof SignedOut) return askForToken();
      if (error instanceof Refused) {
        showConnection("live");
        return main.replaceChildren(h("div", { class: "card" }, h("h1", {}, "Not found"), h("p", {}, error.message), h("a", { href: "/" }, "Overview")));
      }
      const age = heardAt ? ` What you see is from ${clock(heardAt)}.` : "";
      showConnection("offline", `The coordinator does not answer. Trying again; training goes on without it.${age}`);
    }
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? 5 * REFRESH_MS : REFRESH_MS));
  }
}

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
document.getElementById("theme").onclick = () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
};
signOut.onclick = () => {
  token.forget();
  location.reload();
};

// A link's fragment never reaches a server or its logs.
const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  token.set(linked);
  history.replaceState(null, "", location.pathname);
}
follow();
