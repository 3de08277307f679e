"use strict";
const main = () => document.querySelector("main");
const isInAirflow = location.pathname.includes("/rayllm/report/");

function followAirflowsTheme() {
  const theme = localStorage.getItem("theme");
  document.documentElement.style.colorScheme = ["light", "dark"].includes(theme) ? theme : "";
}

if (isInAirflow) {
  followAirflowsTheme();
  addEventListener("storage", followAirflowsTheme);
}

async function request(address, options = {}) {
  const send = (headers) =>
    fetch(address, { signal: AbortSignal.timeout(120000), ...options, headers: { ...options.headers, ...headers } });
  const response = await send({});
  // Airflow 3.1.0 reads no cookie: its own pages send the token that they keep in the browser.
  const token = document.cookie.match(/(?:^|; )_token=([^;]+)/)?.[1] ?? localStorage.getItem("token");
  return response.status === 401 && token ? send({ Authorization: `Bearer ${token}` }) : response;
}

// A failure is shown beside the control that met it.
async function act(control, action) {
  const place = control.closest(".buttons, .heading, .command, .card");
  place.querySelector("[role=alert]")?.remove();
  control.disabled = true;
  try {
    await action();
  } catch (error) {
    place.append(element("span", { role: "alert", className: "alarm", textContent: error.message }));
  }
  control.disabled = false;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function copy(button) {
  const command = document.getElementById("command");
  getSelection().selectAllChildren(command);
  // The clipboard API exists only on HTTPS and on localhost.
  if (navigator.clipboard) await navigator.clipboard.writeText(command.textContent);
  else document.execCommand("copy");
  getSelection().removeAllRanges();
  button.textContent = "Copied";
}

async function download(link) {
  const response = await request(link.href, { signal: null });
  if (!response.headers.get("Content-Type")?.startsWith("text/csv")) {
    throw new Error(`The download failed with status ${response.status}. Reload this page.`);
  }
  element("a", { href: URL.createObjectURL(await response.blob()), download: link.download }).click();
}

document.addEventListener("click", (event) => {
  const action = { copy, clear: runTheTaskAgain, unpause, ...(isInAirflow && { download }) }[event.target.id];
  if (!action) return;
  event.preventDefault();
  act(event.target, () => action(event.target));
});
