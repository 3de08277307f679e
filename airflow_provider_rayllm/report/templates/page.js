"use strict";
const main = () => document.querySelector("main");

document.addEventListener("click", async ({ target }) => {
  if (target.id !== "copy") return;
  const command = document.getElementById("command");
  getSelection().selectAllChildren(command);
  // The clipboard API exists only on HTTPS and on localhost.
  if (navigator.clipboard) await navigator.clipboard.writeText(command.textContent);
  else document.execCommand("copy");
  getSelection().removeAllRanges();
  target.textContent = "Copied";
});

async function load() {
  const options = { signal: AbortSignal.timeout(120000) };
  const response = await fetch(location.href, options);
  // Airflow 3.1.0 reads no cookie: its own pages send the token that they keep in the browser.
  const token = document.cookie.match(/(?:^|; )_token=([^;]+)/)?.[1] ?? localStorage.getItem("token");
  if (response.status !== 401 || !token) return response;
  return fetch(location.href, { ...options, headers: { Authorization: `Bearer ${token}` } });
}

async function refresh() {
  const page = new DOMParser().parseFromString(await (await load()).text(), "text/html");
  const fresh = page.querySelector("main[data-refresh-seconds]");
  if (!fresh) throw new Error("Something else answered, such as a proxy.");
  for (const { id } of main().querySelectorAll("details[open]")) page.getElementById(id)?.setAttribute("open", "");
  document.title = page.title;
  main().replaceWith(fresh);
}

const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

async function keepFresh() {
  if (!main().hasAttribute("data-needs-login")) await sleep(main().dataset.refreshSeconds);
  for (;;) {
    while (document.hidden || !getSelection().isCollapsed) await sleep(1);
    document.getElementById("outdated").hidden = await refresh().then(() => true, () => false);
    await sleep(main().dataset.refreshSeconds);
  }
}

if (main().dataset.refreshSeconds) keepFresh();
