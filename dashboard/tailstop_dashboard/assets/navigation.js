// Links that open inside the session, and a navigation that carries the filter bar's choices to the next page.
// Streamlit follows the browser's history. Its own switch_page, or restoring the filters once a page has opened,
// would leave an extra entry there and spoil Back.

function followLinks(filteredPages, parameters) {
  if (window.openInSession) return;
  window.openInSession = (url, toTop) => {
    history.pushState({}, "", url);
    dispatchEvent(new PopStateEvent("popstate"));
    if (toTop) document.querySelector(".stMain").scrollTo(0, 0);
  };
  const hasBar = (path) => filteredPages.includes(path.split("/").pop() || ".");
  let chosen = [];
  const follow = (event) => {
    if (hasBar(location.pathname))
      chosen = [...new URLSearchParams(location.search)].filter(([name]) => parameters.includes(name));
    const own = event.target.closest(".ts a[href]");
    const tab = event.target.closest("a[data-testid*=Nav]:not([data-testid^=stPageLink])");
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (own) openInSession(own.href, !own.closest("[data-stay]"));
    else if (tab && hasBar(tab.pathname) && chosen.length) {
      openInSession(`${tab.pathname}?${new URLSearchParams(chosen)}`, true);
      tab.closest("[data-testid=stSidebar]")?.querySelector("[data-testid=stSidebarCollapseButton] button")?.click();
    } else return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener("click", follow, true);
}
