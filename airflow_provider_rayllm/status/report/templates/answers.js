// A search that has found nothing in the time of one page goes on by itself.
addEventListener("DOMContentLoaded", () => {
  const link = document.querySelector("a[data-follow]");
  if (link) location.replace(link.href);
});
