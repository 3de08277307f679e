// Changes only what differs, so that a selection, the focus and what is unfolded all stay.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const left = [...old.childNodes].filter((node) => node.role !== "alert");
  for (const child of [...fresh.childNodes]) {
    const isAlike = (node) => node.nodeName === child.nodeName && node.id === child.id;
    // Only a node with an id is looked for further on. Others would be mistaken for their neighbours.
    const at = child.id ? left.findIndex(isAlike) : left.slice(0, 1).findIndex(isAlike);
    if (at < 0) {
      old.insertBefore(child, left[0] ?? null);
      continue;
    }
    for (const gone of left.splice(0, at)) gone.remove();
    update(left.shift(), child);
  }
  for (const gone of left) gone.remove();
}

async function refresh() {
  const response = await request(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main[data-refresh-seconds]");
  if (!fresh) throw new Error(`something else answered, such as a proxy, with status ${response.status}`);
  document.title = page.title;
  update(main(), fresh);
}

const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

async function keepFresh() {
  const notice = document.getElementById("outdated");
  let isDue = main().hasAttribute("data-needs-login");
  while (Number(main().dataset.refreshSeconds)) {
    if (!isDue) await sleep(main().dataset.refreshSeconds);
    while (document.hidden) await sleep(1);
    isDue = false;
    const failure = await refresh().catch((error) => error);
    notice.hidden = !failure;
    notice.textContent = failure ? `This page is out of date, and keeps trying: ${failure.message}.` : "";
  }
}

addEventListener("DOMContentLoaded", () => keepFresh().then(drawTheRetryForm));
