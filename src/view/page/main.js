// Puts the page together.

document.title = `${plan.title}: memory plan`;
byId("title").textContent = plan.title;
byId("subtitle").textContent = plan.subtitle;

function goTo(focus) {
  byId("explorer").scrollIntoView();
  focus();
}
const toSearch = () => goTo(() => (byId("search").focus(), byId("search").select()));
byId("to-layers").onclick = () => goTo(() => moveBy(0));
byId("to-search").onclick = toSearch;
byId("to-map").onclick = () => goTo(() => canvas.focus());
byId("picked").onclick = () => {
  byId("details").scrollIntoView();
  byId("details").querySelector("h2").focus();
};
document.onkeydown = (event) => {
  if (event.target !== byId("search")) handling({ "/": toSearch, Escape: goBack })(event);
};

const darkSystem = matchMedia("(prefers-color-scheme: dark)");
darkSystem.onchange = readColours;
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : darkSystem.matches) ? "light" : "dark";
  readColours();
};

showSummary();
showCurve();
showMap();
showLayers();
showSelection();
listenToMap();
listenToSearch();
